"""Every operation against every dtype and reduce op, and every length at which algorithms change."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from accel_plugins.api.capabilities import DTYPES, RARE_DTYPES
from accel_plugins.conformance.calls import FAMILY, ONE_PART_PER_RANK, OPS, REDUCING, CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.operations import case_for
from accel_plugins.conformance.setting import Setting
from accel_plugins.support.exact_data import reduce_ops_for

MIB = 2**20
LARGEST_BYTES = 16 * MIB
PRIMES = (97, 251, 1021, 4099, 10007, 65521, 100003)


def cases(setting: Setting) -> Iterator[Case]:
    for op in OPS:
        calls = [*_dtypes(op), *_lengths(op), *_powers_of_two(op, setting), *_declared_limits(op, setting)]
        yield from (case_for(call) for call in calls if call.possible(setting.world_size))
    if setting.huge:
        pair = (0, 1) if setting.world_size > 2 else None
        for op in OPS:
            call = CallSpec(op, "uint8", (2**30 + 1 if op in ONE_PART_PER_RANK else 2**31 + 1,))
            if call.possible(setting.world_size):
                yield case_for(call, pair, variant=f"{call.variant}-huge", patience=20)


def _dtypes(op: str) -> Iterator[CallSpec]:
    for dtype in DTYPES:
        for reduce_op in reduce_ops_for(dtype) if op in REDUCING else ("sum",):
            yield CallSpec(op, dtype, (37,), reduce_op)
            # A round size, for libraries that take only multiples of some alignment.
            yield CallSpec(op, dtype, (512,), reduce_op, asynchronous=True)
    if op not in REDUCING:
        yield from (
            CallSpec(op, dtype) for dtype in RARE_DTYPES if dtype != "complex32" and hasattr(torch, dtype)
        )


def _lengths(op: str) -> Iterator[CallSpec]:
    shapes = [(), (0,), (1, 0, 2), (3, 5, 7), *((length,) for length in range(1, 66))]
    yield from (CallSpec(op, shape=shape) for shape in shapes)
    if op in ("all_reduce", "reduce_scatter_tensor"):
        yield from (CallSpec(op, shape=shape, reduce_op="avg") for shape in shapes)
    for length in PRIMES:
        yield CallSpec(op, "uint8", (length,))
        yield CallSpec(op, "bfloat16", (length,), asynchronous=True)
    for length in range(1, 10):
        yield CallSpec(op, "uint8", (length,))
    if op in REDUCING:
        # Long enough for the algorithms that are chosen for bandwidth.
        for dtype in ("bool", "int64", "float16", "float64"):
            yield from (CallSpec(op, dtype, (32771,), reduce_op) for reduce_op in reduce_ops_for(dtype))


def _powers_of_two(op: str, setting: Setting) -> Iterator[CallSpec]:
    """No buffer is much over 16 MiB, so the parts of an operation that has one for each rank stay smaller."""
    parts = setting.world_size if op in ONE_PART_PER_RANK else 1
    for nbytes in (2**exponent for exponent in range(9, 25)):
        if nbytes * parts <= LARGEST_BYTES:
            for step in (-1, 0, 1):
                yield CallSpec(op, shape=(nbytes // 4 + step,), asynchronous=step < 0)
        # Multiples are round too, and another dtype reaches the same bytes at another count.
        if 3 * nbytes * parts <= LARGEST_BYTES // 2:
            yield CallSpec(op, "bfloat16", (3 * nbytes // 2,))
        if nbytes * parts <= MIB:
            yield CallSpec(op, "int64", (nbytes // 8,), asynchronous=True)
    if op == "all_gather_into_tensor" and setting.world_size <= 8:
        yield CallSpec(op, shape=(LARGEST_BYTES // 4,))


def _declared_limits(op: str, setting: Setting) -> Iterator[CallSpec]:
    for support in setting.capabilities.supports(FAMILY[op]) if setting.capabilities else ():
        sizes = support.size_range(setting.world_size)
        limits = (support.multiple_of, support.byte_limit(setting.world_size) or 0, sizes[0], sizes[-1])
        dtype = "float32" if "float32" in support.dtypes else min(support.dtypes, default="float32")
        itemsize = getattr(torch, dtype).itemsize
        for limit in dict.fromkeys(limits):
            if itemsize < limit <= 4 * LARGEST_BYTES and dtype in DTYPES:
                yield from (CallSpec(op, dtype, (limit // itemsize + step,)) for step in (-1, 0, 1))
