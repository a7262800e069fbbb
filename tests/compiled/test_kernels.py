"""shm's C++ reductions give the bits of ``reduce_into``."""

import pytest
import torch
import torch.distributed as dist

from accel_plugins import reduce_into
from accel_shm import Shm
from ranks import run_ranks


def values(rank, dtype):
    """Random bits, and so subnormals, infinities and NaNs too. The last floats are alike in size."""
    generator = torch.Generator().manual_seed(rank)
    bits = torch.randint(0, 256, (9001 * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    if dtype.is_floating_point:
        bits[5000:] = torch.randn(4001, generator=generator)
    return bits


@pytest.mark.parametrize("size", [2, 3])
def test_every_declared_reduction(size):
    def main(rank, size):
        results = []
        for support in Shm.capabilities.supports("all_reduce"):
            for dtype in (getattr(torch, name) for name in support.dtypes):
                parts = [values(each, dtype) for each in range(size)]
                for op in support.reduce_ops:
                    reduce_into(expected := torch.empty_like(parts[0]), parts, op)
                    dist.all_reduce(result := parts[rank].clone(), getattr(dist.ReduceOp, op.upper()))
                    torch.testing.assert_close(
                        result, expected, rtol=0, atol=0, equal_nan=True, msg=f"{dtype} {op}"
                    )
                    results.append(result.view(torch.uint8).numpy().tobytes())
        return results

    first, *others = run_ranks(main, size, "shm")
    assert len(first) == 55 and all(each == first for each in others)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_narrow_float_is_widened_and_rounded_as_by_torch(dtype):
    def main(rank, size):
        every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
        for other in (every.roll(1), every.flip(0), every.roll(12345), torch.full_like(every, 0.3)):
            for op, combine in [(dist.ReduceOp.SUM, torch.add), (dist.ReduceOp.PRODUCT, torch.mul)]:
                dist.all_reduce(result := (every, other)[rank].clone(), op)
                expected = combine(every.float(), other.float()).to(dtype)
                torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)

    run_ranks(main, 2, "shm")
