"""Writes one call as a script that needs only torch, by recording what each rank would do."""

from __future__ import annotations

import base64
import contextlib
import lzma
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import torch
from torch import Tensor

from accel_plugins.conformance.buffers import Buffer, first_difference
from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import start

_MOST_VALUES_SHOWN = 64
_MAKE_NO_CALL = ("dist.P2POp", "dist._make_nccl_premul_sum")


@dataclass(frozen=True)
class _Name:
    """Stands for something in the script, such as ``dist.all_reduce``."""

    _recorder: _Recorder
    _text: str

    def __getattr__(self, member: str) -> Any:
        if member == "_coalescing_manager":
            return self._recorder.manager
        return _Name(self._recorder, f"{self._text}.{member}")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._recorder.call(self._text, arguments, keywords)


class _Recorder:
    """Turns one rank's calls of ``torch.distributed`` into lines of Python."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.buffers: list[Buffer] = []
        self._indent = ""

    def call(self, function: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        words = [*map(self._source, arguments), *(f"{name}=True" for name, on in keywords.items() if on)]
        text = f"{function}({', '.join(words)})"
        if function in _MAKE_NO_CALL:
            return _Name(self, text)
        if function == "dist.batch_isend_irecv":
            text = f"works += {text}"
        elif keywords.get("async_op") or function in ("dist.isend", "dist.irecv"):
            text = f"works.append({text})"
        self.lines.append(self._indent + text)
        return []

    @contextlib.contextmanager
    def manager(self, group: _Name, device: torch.device | None, async_ops: bool) -> Iterator[list[Any]]:
        arguments = f"group, {'device' if device else None}, async_ops={async_ops}"
        self.lines.append(f"with dist._coalescing_manager({arguments}) as manager:")
        self._indent = "    "
        yield []
        self.lines += ["works.append(manager)"] * async_ops

    def _source(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(self._source, value))}]"
        if not isinstance(value, Tensor):
            return value._text if isinstance(value, _Name) else repr(value)
        memories = [buffer.tensor.untyped_storage().data_ptr() for buffer in self.buffers]
        number = memories.index(value.untyped_storage().data_ptr())
        if value is self.buffers[number].tensor:
            return f"t{number}"
        return f"t{number}.as_strided({tuple(value.shape)}, {value.stride()}, {value.storage_offset()})"


def write_script(
    world: Context, call: CallSpec, ranks: tuple[int, ...] | None, heading: str, in_process: bool
) -> str:
    members = ranks or world.ranks
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    bodies = {rank: "\n".join(_lines_of(rank, world, call, members)) for rank in sorted(members)}
    return environment.get_template("script.py.jinja").render(
        heading=[line for text in heading.splitlines() for line in textwrap.wrap(text, 100) or [""]],
        target=world.process.target,
        ranks=ranks and list(ranks),
        dtype=call.dtype,
        in_process=in_process,
        bodies=bodies,
        unpacks=any("unpack(" in body for body in bodies.values()),
    )


def _lines_of(rank: int, world: Context, call: CallSpec, members: tuple[int, ...]) -> Iterator[str]:
    recorder = _Recorder()
    group: Any = _Name(recorder, "group")
    process = replace(world.process, rank=rank, device=torch.device("cpu"))
    operands = Operands(
        replace(world, process=process, group=group, ranks=members), call, api=_Name(recorder, "dist")
    )
    recorder.buffers = operands.buffers
    start(operands)
    for number, buffer in enumerate(operands.buffers):
        tensor = buffer.tensor
        yield f"t{number} = place({_values(tensor)}, {tensor.stride()}, {tensor.storage_offset()})"
    yield from recorder.lines
    yield "wait()"
    for number, buffer in enumerate(operands.buffers):
        if not operands.is_advisory(buffer):
            # A sum of two terms has one right rounding, so any bias shows as a difference.
            tolerance = 0.0 if call.data == "unbiased" else buffer.tolerance
            yield f"check({buffer.name!r}, t{number}, {_values(buffer.expected)}, {tolerance})"


def _values(tensor: Tensor) -> str:
    """Return an expression for the same bits: the numbers, if there are few and they say it all."""
    shape = tuple(tensor.shape)
    if tensor.numel() <= _MOST_VALUES_SHOWN:
        numbers = tensor.flatten().tolist()
        again = torch.tensor(numbers, dtype=tensor.dtype).view(shape)
        if (
            "n" not in repr(numbers)
            and "j" not in repr(numbers)
            and not first_difference("", again, tensor, None)
        ):
            return f"torch.tensor({numbers}, dtype=dtype).view({shape})"
    raw = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    if tensor.numel() <= _MOST_VALUES_SHOWN:
        return f"from_bytes(bytes.fromhex({raw.hex(' ', tensor.itemsize)!r}), {shape})"
    return f"from_bytes(unpack({base64.b64encode(lzma.compress(raw, preset=1)).decode()!r}), {shape})"
