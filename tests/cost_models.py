"""A cost model with round figures, so that every estimate can be worked out by hand."""

import json

from accel_plugins.cost.model import OPERATIONS, CostModel

MB = 1_000_000


def made_up_model(backend="gloo", device="cpu", milliseconds=1.0):
    """Two ranks take ``milliseconds`` for no data, and as much again for each MB. Four take twice that."""

    def curve(factor):
        return tuple(
            (size, factor * milliseconds * (1 + size / MB) / 1e3) for size in (1, MB, 8 * MB, 16 * MB)
        )

    return CostModel(
        backend=backend,
        device=device,
        collectives={
            op: {n: curve(n / 2 * (4 if "coalesced" in op else 1)) for n in (2, 4)} for op in OPERATIONS
        },
        memory_bytes_per_second=1e9,
        flops_per_second={"float32": 1e9},
    )


def save(path, **changes):
    path.write_text(json.dumps(made_up_model(**changes).to_json()))
    return path
