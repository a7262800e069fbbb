"""Writes a program as a script that needs only torch, by recording what each rank would do."""

from __future__ import annotations

import base64
import contextlib
import lzma
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import torch
from torch import Tensor

from accel_plugins.conformance.buffers import Buffer, first_difference
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.playing import Player, Prepared
from accel_plugins.conformance.program import Program, Wait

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


class _Recorder(Player):
    """Turns one rank's part in a program into lines of Python."""

    def __init__(self) -> None:
        self.api, self.lines = _Name(self, "dist"), list[str]()
        self._numbers: dict[Buffer, int] = {}
        self._indent, self._works = "", "works"

    def member(self, world: Context, ranks: tuple[int, ...] | None) -> Context | None:
        return world.within(ranks or world.ranks, _Name(self, _group_name(ranks)))

    def prepare(self, operands: Operands) -> Prepared:
        make_call, works = super().prepare(operands).make_call, f"works{len(self._numbers)}"
        for buffer in operands.buffers:
            number, tensor = self._numbers.setdefault(buffer, len(self._numbers)), buffer.tensor
            self._write(f"t{number} = place({_values(tensor)}, {tensor.stride()}, {tensor.storage_offset()})")

        def record() -> list[Any]:
            self._works = works
            self._write(f"{works} = []")
            make_call()
            return [works]

        return Prepared(operands, record)

    def refill(self, operands: Operands, source: Operands) -> None:
        super().refill(operands, source)
        for buffer in operands.buffers:
            self._write(f"t{self._numbers[buffer]}.copy_({_values(buffer.tensor)})")

    def drop_inputs(self, operands: Operands) -> None:
        for number in (self._numbers[buffer] for buffer in operands.buffers if buffer.is_input):
            self._write(f"del memories[id(t{number})], t{number}")
        for size in (buffer.nbytes for buffer in operands.buffers if buffer.is_input):
            self._write(f"torch.full([{size}], 0x5A, dtype=torch.uint8).to(device)")
        super().drop_inputs(operands)

    def finish(self, operands: Operands, works: list[Any], wait: Wait, where: str) -> None:
        self._write(f"finish({works[0]}, {wait!r})")
        for buffer in operands.buffers:
            if not operands.is_advisory(buffer):
                # A sum of two terms has one right rounding, so any bias shows as a difference.
                tolerance = 0.0 if operands.call.data == "unbiased" else buffer.tolerance
                self._write(
                    f"check({buffer.name!r}, t{self._numbers[buffer]}, {_values(buffer.expected)}, "
                    f"{tolerance})"
                )

    def on_thread(self, member: Context, begin: Callable[[], Callable[[], None]]) -> Callable[[], None]:
        name = f"thread{len(self.lines)}"
        with self._block("@on_thread", f"def {name}():"):
            begin()()
        return lambda: self._write(f"{name}.result()")

    def call(self, function: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        def source() -> str:
            words = [*map(self._source, arguments), *(f"{name}=True" for name, on in keywords.items() if on)]
            return f"{function}({', '.join(words)})"

        if function in _MAKE_NO_CALL:  # its tensors have no names yet
            return source
        text = source()
        if function == "dist.batch_isend_irecv":
            text = f"{self._works} += {text}"
        elif keywords.get("async_op") or function in ("dist.isend", "dist.irecv"):
            text = f"{self._works}.append({text})"
        self._write(text)
        return []

    @contextlib.contextmanager
    def manager(self, group: _Name, device: torch.device | None, async_ops: bool) -> Iterator[list[Any]]:
        arguments = f"{group._text}, {'device' if device else None}, async_ops={async_ops}"
        with self._block(f"with dist._coalescing_manager({arguments}) as manager:"):
            yield []
        self._write(*[f"{self._works}.append(manager)"] * async_ops)

    def _write(self, *lines: str) -> None:
        self.lines += [self._indent + line for line in lines]

    @contextlib.contextmanager
    def _block(self, *heading: str) -> Iterator[None]:
        self._write(*heading)
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def _source(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(self._source, value))}]"
        if not isinstance(value, Tensor):
            return value._text if isinstance(value, _Name) else value() if callable(value) else repr(value)
        (buffer,) = (
            each for each in self._numbers if each.tensor.untyped_storage() is value.untyped_storage()
        )
        name = f"t{self._numbers[buffer]}"
        if value is buffer.tensor:
            return name
        return f"{name}.as_strided({tuple(value.shape)}, {value.stride()}, {value.storage_offset()})"


def write_script(world: Context, program: Program, heading: str, in_process: bool) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    bodies: dict[int, str] = {}
    for rank in world.ranks:
        recorder = _Recorder()
        process = replace(world.process, rank=rank, device=torch.device("cpu"))
        recorder.play(replace(world, process=process), program)
        bodies |= {rank: "\n".join(recorder.lines)} if recorder.lines else {}
    return environment.get_template("script.py.jinja").render(
        heading=[line for text in heading.splitlines() for line in textwrap.wrap(text, 100) or [""]],
        target=world.process.target,
        groups={_group_name(step.ranks): step.ranks and list(step.ranks) for step in program},
        in_process=in_process,
        bodies=bodies,
        unpacks=any("unpack(" in body for body in bodies.values()),
        has_threads=any(step.thread for step in program),
    )


def _group_name(ranks: tuple[int, ...] | None) -> str:
    return "_".join(["group", *map(str, ranks or ())])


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
            return f"torch.tensor({numbers}, dtype={tensor.dtype}).view({shape})"
    raw = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    if tensor.numel() <= _MOST_VALUES_SHOWN:
        return f"from_bytes(bytes.fromhex({raw.hex(' ', tensor.itemsize)!r}), {tensor.dtype}, {shape})"
    packed = base64.b64encode(lzma.compress(raw, preset=1)).decode()
    return f"from_bytes(unpack({packed!r}), {tensor.dtype}, {shape})"
