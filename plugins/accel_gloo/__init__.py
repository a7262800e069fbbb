"""torch's own CPU backend, described. The conformance suite observed all of this."""

from accel_gloo.faults import KNOWN_FAULTS
from accel_plugins import DTYPES, Capabilities, NativePlugin, Probe, Support

_INTEGERS = ("uint8", "int8", "int32", "int64")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_COMPLEX = ("complex64", "complex128")
_REDUCED = (
    Support(dtypes=("bool", *_INTEGERS), reduce_ops=("sum", "product", "min", "max", "band", "bor", "bxor")),
    Support(dtypes=_FLOATS, reduce_ops=("sum", "product", "min", "max", "avg")),
    Support(dtypes=_COMPLEX, reduce_ops=("sum", "avg")),
)
_ANY = Support(dtypes=DTYPES)
_REAL = ("bool", *_INTEGERS, *_FLOATS)
_MOVED = Support(dtypes=(*_REAL, *_COMPLEX))


class Gloo(NativePlugin):
    """The backend for CPU tensors that comes with torch."""

    name = "gloo"
    device_type = "cpu"
    evidence = "cpu library"
    environment = ("GLOO_SOCKET_IFNAME", "GLOO_DEVICE_TRANSPORT", "TORCH_GLOO_LAZY_INIT")
    capabilities = Capabilities(
        ops={
            "transfer": _ANY,
            "broadcast": _MOVED,
            "all_reduce": _REDUCED,
            "reduce": _REDUCED,
            "all_gather": _MOVED,
            "gather": Support(dtypes=_REAL),
            "scatter": _MOVED,
            "reduce_scatter": _REDUCED,
            "all_to_all": _MOVED,
            "all_to_all_v": _MOVED,
            "barrier": Support(),
        },
        refuses=(
            "strided",
            "stacked_all_gather",
            "stacked_reduce_scatter",
            "gather_into_tensor",
            "uneven_all_gather",
            "ragged_all_to_all",
            "self_send",
        ),
        supports_coalescing=False,
        tags=True,
        any_source=True,
        independent_p2p=True,
        known_faults=KNOWN_FAULTS,
    )

    def probe(self) -> Probe:
        import torch.distributed as dist

        if dist.is_available() and dist.is_gloo_available():
            return Probe(devices=1)
        return Probe(0, "not built in", "this torch was built without gloo", "install a torch that has it")
