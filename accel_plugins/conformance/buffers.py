"""Tensors for the backend: built and compared on the CPU, poisoned, and set in guard bytes."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

POISON = 0xA5
GUARD_BYTES = 512
_BLOCK = 16384

#: ``offset`` is dense but unaligned, and ``strided`` is ``x[..., ::2]``.
Layout = Literal["dense", "offset", "strided", "transposed", "channels_last", "rotated"]


class Buffer:
    """A tensor on the device, and what it must hold afterwards.

    :param initial: ``None`` for an output, which starts as poison.
    :param is_moved: No arithmetic touches it, so it is compared bit for bit. So is every input.
    """

    def __init__(
        self,
        name: str,
        initial: Tensor | None,
        expected: Tensor,
        device: torch.device,
        layout: Layout = "dense",
        tolerance: float = 0.0,
        is_moved: bool = False,
        rank: int = 0,
    ) -> None:
        self.name = name
        self.is_input = initial is expected
        self.expected = expected
        #: ``None`` asks for the same bits.
        self.tolerance = None if is_moved or self.is_input else tolerance
        self._strides = _strides(tuple(expected.shape), layout)
        self._start = GUARD_BYTES // expected.itemsize + (layout == "offset")
        self._span = expected.numel() * (2 if layout == "strided" else 1)
        # A device may not keep a bool's byte above 1, so a bool output starts as the opposite of its answer.
        # Other guards differ by rank and role, or an overrun that copies one onto another would not show.
        self._guard = 1 if expected.dtype == torch.bool else 0x10 + 2 * (rank % 32) + self.is_input
        if initial is None and expected.dtype == torch.bool:
            initial = ~expected
        self.nbytes = (2 * self._start + self._span) * expected.itemsize
        image = torch.full((self.nbytes,), self._guard, dtype=torch.uint8).view(expected.dtype)
        if initial is None:
            initial = torch.full((expected.itemsize,), POISON, dtype=torch.uint8).view(expected.dtype)[0]
        self._view(image).copy_(initial)
        self._memory = image.to(device)
        self.tensor = self._view(self._memory)

    def refill(self, other: Buffer) -> None:
        """Take the contents of a buffer of the same shape and layout, and what that must hold."""
        self._memory.copy_(other._memory)
        self.expected = other.expected

    def problem(self) -> tuple[str, str] | None:
        """Return the cause and the description of what is wrong, if anything is."""
        image = self._memory.cpu()
        got = self._view(image)
        if difference := first_difference(self.name, got, self.expected, self.tolerance):
            if self.is_input:
                return "an input was changed", difference
            if "poison" in difference:
                return "output not written", difference
            return ("bits were changed" if "has the bits" in difference else "wrong values"), difference
        return self.overrun(image)

    def overrun(self, image: Tensor | None = None) -> tuple[str, str] | None:
        """Like ``problem``, for the bytes around and between the elements only."""
        raw = _bytes(self._memory.cpu() if image is None else image)
        itemsize = self.expected.itemsize
        start, end = self._start * itemsize, (self._start + self._span) * itemsize
        regions = {"before": raw[:start], "after": raw[end:]}
        if self._span > self.expected.numel():
            regions["between the elements of"] = raw[start:end].reshape(-1, 2, itemsize)[:, 1]
        for place, region in regions.items():
            if changed := np.count_nonzero(region != self._guard):
                return "wrote outside the tensor", f"{changed} byte(s) {place} {self.name} were overwritten"
        return None

    def _view(self, memory: Tensor) -> Tensor:
        return memory.as_strided(self.expected.shape, self._strides, self._start)


def first_difference(name: str, got: Tensor, expected: Tensor, tolerance: float | None = 0.0) -> str | None:
    """Describe the first element that differs.

    :param tolerance: With a number, any NaN equals any other and the two zeros are equal. ``None`` asks for
        the same bits.
    """
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"{name} is {got.dtype} {list(got.shape)}, expected {expected.dtype} {list(expected.shape)}"
    got_bytes, expected_bytes = _bytes(got), _bytes(expected)
    if _equal(got_bytes, expected_bytes):
        return None
    got_bytes, expected_bytes = (raw.reshape(-1, got.itemsize) for raw in (got_bytes, expected_bytes))
    word = f"u{min(got.itemsize, 8)}"
    differing = np.flatnonzero((got_bytes.view(word) != expected_bytes.view(word)).any(axis=1))
    for start in range(0, len(differing), _BLOCK):
        block = differing[start : start + _BLOCK]
        values, right = _numbers(got_bytes[block], got.dtype), _numbers(expected_bytes[block], got.dtype)
        first, only_bits = 0, False
        if got.is_floating_point() or got.is_complex():
            close = torch.isclose(values, right, rtol=tolerance or 0, atol=0, equal_nan=True).numpy()
            first, only_bits = int(close.argmin()), bool(close.all())
            if only_bits and tolerance is not None:
                continue
        index = ", ".join(str(i) for i in np.unravel_index(block[first], tuple(got.shape))) or "()"
        count = f"{len(differing)} of {got.numel()} differ"
        if only_bits:
            bits, wanted = (raw[block[first]][::-1].tobytes().hex() for raw in (got_bytes, expected_bytes))
            return (
                f"{name}[{index}] has the bits 0x{bits}, expected 0x{wanted} ({right[first].item()}); {count}"
            )
        note = " (still poison)" if (got_bytes[block[first]] == POISON).all() and got.itemsize > 1 else ""
        return f"{name}[{index}] is {values[first].item()}{note}, expected {right[first].item()}; {count}"
    return None


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare in blocks, which stay in the cache and need no copy of a large tensor."""
    blocks = (slice(start, start + 16 * _BLOCK) for start in range(0, len(first), 16 * _BLOCK))
    return all(first[block].tobytes() == second[block].tobytes() for block in blocks)


def _bytes(tensor: Tensor) -> np.ndarray:
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


def _numbers(raw: np.ndarray, dtype: torch.dtype) -> Tensor:
    """A bool is shown as the byte that is stored."""
    values = torch.from_numpy(raw.reshape(-1)).view(torch.uint8 if dtype == torch.bool else dtype)
    if dtype.is_complex:
        return values.to(torch.complex128)
    return values.double() if dtype.is_floating_point else values


def _strides(shape: tuple[int, ...], layout: Layout) -> list[int]:
    outermost_first = list(range(len(shape)))
    if layout == "transposed":
        outermost_first.reverse()
    elif layout == "channels_last":
        outermost_first.append(outermost_first.pop(-3))
    elif layout == "rotated":
        outermost_first.append(outermost_first.pop(0))
    step = 2 if layout == "strided" else 1
    inner = {axis: outermost_first[place + 1 :] for place, axis in enumerate(outermost_first)}
    return [step * math.prod(max(shape[i], 1) for i in inner[axis]) for axis in range(len(shape))]
