"""Writes traces as NCCL leaves them, in each format. These are stand-ins: NCCL needs a GPU."""

import json
from dataclasses import dataclass

from accel_plugins.replay.planning import assemble, make_plan
from accel_plugins.replay.planning.steps import Finish
from accel_plugins.replay.reading import read_traces

SCHEMAS = ["1.0.1", "1.0.2-chakra.0.0.4", "1.0.3-chakra.0.0.4", "1.1.0-chakra.0.0.4", "1.1.1-chakra.0.0.4"]
FORMATS = [*SCHEMAS, "profiler"]
DTYPES = {
    "float32": ("float", "Float"),
    "int64": ("long int", "Long"),
    "bfloat16": ("c10::BFloat16", "BFloat16"),
    "uint8": ("unsigned char", "Byte"),
    "complex64": ("c10::complex<float>", "ComplexFloat"),
}


@dataclass
class Comm:
    """One ``record_param_comms``. ``peer`` is a root or a peer, and ``ranks`` is ``None`` for everyone."""

    name: str
    inputs: tuple = ()
    outputs: tuple | None = None
    dtype: str = "float32"
    input_splits: tuple = ()
    output_splits: tuple = ()
    peer: int | None = None
    sequence: int = 1
    p2p: bool = False
    group: str = "0"
    ranks: range | None = None

    def slot(self, rank, world_size):
        return self.members(world_size).index(rank) if self.peer is None else self.peer

    def members(self, world_size):
        return self.ranks or range(world_size)

    def results(self):
        return self.inputs if self.outputs is None else self.outputs


def trace(comms, rank=0, world_size=1, form=SCHEMAS[-1]):
    if form == "profiler":
        events = [_event(comm, index, rank, world_size) for index, comm in enumerate(comms)]
        kernels = [event | {"cat": "kernel"} for event in events]
        return {
            "distributedInfo": {"rank": rank, "world_size": world_size},
            "traceEvents": events[::-1] + kernels,
        }
    nodes = [_node(comm, 10 + index, rank, world_size, form) for index, comm in enumerate(comms)]
    if form != "1.0.1":
        table = [{"pg_name": "0", "backend_id": 7000 + rank, "ranks": [], "group_size": world_size}]
        nodes.append(node("## process_group:init ##", 3, [json.dumps(table)], ["String"]))
    return {"schema": form, "nodes": nodes[::-1]}


def node(name, number, values, types, outputs=(), output_types=(), flat=False):
    if flat:
        sides = {"inputs": values, "input_types": types, "outputs": outputs, "output_types": output_types}
        return {"name": name, "id": number, "parent": 1, "tid": 1, **sides}
    return {
        "id": number,
        "name": name,
        "ctrl_deps": 1,
        "inputs": {"values": values, "types": types},
        "outputs": {"values": outputs, "types": output_types},
        "attrs": [{"name": "tid", "type": "uint64", "value": 1}],
    }


def _node(comm, number, rank, world_size, schema):
    def tensors(sizes):
        types = ",".join(f"Tensor({DTYPES[comm.dtype][0]})" for _ in sizes)
        return [[[5, 6, 0, size, 4, "cuda:0"] for size in sizes]], [f"GenericList[{types}]"]

    age, members = SCHEMAS.index(schema), comm.members(world_size)
    anonymous = comm.name == "wait" and age < 4
    values = [
        [comm.sequence, comm.p2p] if age == 4 else comm.sequence,
        (0 if anonymous else 7000 + rank) if age < 2 else ["" if anonymous else comm.group, ""],
        comm.slot(rank, world_size),
        comm.name,
        list(comm.input_splits),
        list(comm.output_splits),
    ]
    values += [members.start, members.step] * (age >= 2) + [len(members)] * (age >= 1) + [True] * (age == 4)
    types = ["String" if isinstance(value, str) else "Other" for value in values]
    if not comm.inputs and not comm.outputs:
        return node("record_param_comms", number, values, types, flat=age == 0)
    first, first_type = tensors(comm.inputs)
    return node(
        "record_param_comms", number, first + values, first_type + types, *tensors(comm.results()), age == 0
    )


def _event(comm, index, rank, world_size):
    members = comm.members(world_size)
    args = {
        "Collective name": comm.name,
        "dtype": DTYPES[comm.dtype][1],
        "In msg nelems": sum(comm.inputs),
        "Out msg nelems": sum(comm.results()),
        "In split size": str(list(comm.input_splits)).replace("'", ""),
        "Out split size": str(list(comm.output_splits)).replace("'", ""),
        "Group size": len(members),
        "Process Group Name": comm.group,
        "Process Group Ranks": str(list(members)),
        "Rank": comm.slot(rank, world_size),
        "Seq": comm.sequence,
    }
    return {
        "ph": "X",
        "cat": "cpu_op",
        "name": "record_param_comms",
        "tid": 1,
        "ts": index + 0.5,
        "args": args,
    }


def write_job(folder, comms_by_rank, form=SCHEMAS[-1], name="rank-{}.json"):
    for rank, comms in enumerate(comms_by_rank):
        path = folder / name.format(rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(trace(comms, rank, len(comms_by_rank), form), indent=1))
    return folder


def write_profiles(folder, calls_by_rank):
    """Write older profiler traces. A call is an operator, its arguments, an annotation and that one's input.

    An argument is a type and a shape. A name that is ``None`` leaves its event out.
    """

    def event(category, name, start, duration, arguments):
        args = {"Input type": [kind for kind, _ in arguments], "Input Dims": [dims for _, dims in arguments]}
        return {"cat": category, "name": name, "tid": 1, "ts": start, "dur": duration, "args": args}

    for rank, calls in enumerate(calls_by_rank):
        events = []
        for number, (operator, arguments, annotation, tensor) in enumerate(calls):
            start = 10 * number
            events.append(event("cpu_op", "record_param_comms", start + 1, 8, [("Scalar", [])]))
            if operator:
                events.append(event("cpu_op", operator, start, 10, arguments))
            if annotation:
                events.append(event("user_annotation", annotation, start, 30, [tensor]))
                events.append(event("gpu_user_annotation", annotation, start + 15, 5, []))
        info = {"rank": rank, "world_size": len(calls_by_rank)}
        content = {"distributedInfo": info, "traceEvents": events[::-1]}
        (folder / f"rank-{rank}.json").write_text(json.dumps(content))
    return folder


def plan_of(path, world_size=None, blocking=False):
    return make_plan(assemble(read_traces(path, 1 << 30), world_size), blocking)


def _edge(described):
    return described[0].op, described[0].peer or 0


def outline(plan, rank, by_edges=False):
    """Return a rank's steps as text, with everything that a replay depends on."""
    lines = []
    for step in plan.program(rank).steps:
        launch = step.launch if isinstance(step, Finish) else step
        verb = (
            "wait"
            if launch is not step
            else "do"
            if launch.blocking
            else "batch"
            if launch.batch
            else "start"
        )
        calls = [str(call) + f" <- {list(call.received)}" * bool(call.received) for call in launch.calls]
        if by_edges:  # in a batch, only the order within one direction to one peer means anything
            calls = [text for _, text in sorted(zip(launch.calls, calls, strict=True), key=_edge)]
        lines.append(f"{verb} {' + '.join(calls)} on {list(launch.calls[0].group.members)}")
    return lines
