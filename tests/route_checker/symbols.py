"""Symbols that stand for data, and what each collective means on them.

Element ``i`` of each buffer starts as ``a + b * i`` modulo a large prime, with its own random ``a`` and
``b``. Every reduction adds. So a contribution that is lost, doubled or misplaced changes the result, and a
run of elements costs as little as one.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise

from accel_plugins.engine.execution.arithmetic import accumulator

PRIME = 2**61 - 1
FAMILIES = {
    "all_gather_into_tensor": "all_gather",
    "gather_into_tensor": "gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "all_to_all_v": "all_to_all",
}


@dataclass
class Data:
    """Runs of elements. A value is (first element, slope, order of combination, times rounded)."""

    starts: list
    values: list
    length: int

    def at(self, place):
        index = bisect_right(self.starts, place) - 1
        first, slope, *rest = value = self.values[index]
        offset = place - self.starts[index]
        return ((first + slope * offset) % PRIME, slope, *rest) if offset else value

    def cut(self, start, length):
        if not length:
            return Data([], [], 0)
        low, high = bisect_right(self.starts, start), bisect_left(self.starts, start + length)
        starts = [0, *[each - start for each in self.starts[low:high]]]
        return Data(starts, [self.at(start), *self.values[low:high]], length)

    def write(self, start, data):
        stop = start + data.length
        starts, values = [each + start for each in data.starts], data.values
        if stop < self.length:
            starts, values = [*starts, stop], [*values, self.at(stop)]
        replaced = slice(bisect_left(self.starts, start), bisect_right(self.starts, stop))
        self.starts[replaced], self.values[replaced] = starts, values

    def times(self, factor, rounds=False):
        by = factor.numerator * pow(factor.denominator, -1, PRIME)
        values = [(a * by % PRIME, b * by % PRIME, order, n + rounds) for a, b, order, n in self.values]
        return Data(self.starts, values, self.length)

    def difference(self, other, fields):
        if self.length != other.length:
            return min(self.length, other.length)
        places = sorted({*self.starts, *other.starts})
        return next((each for each in places if self.at(each)[:fields] != other.at(each)[:fields]), None)


def joined(parts):
    whole = Data([], [], 0)
    for part in parts:
        whole.starts += [whole.length + start for start in part.starts]
        whole.values += part.values
        whole.length += part.length
    return whole


def reduced(parts, op, dtype):
    is_integer = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    is_narrow = dtype is not None and accumulator(dtype) is not dtype and op not in ("min", "max")
    rounds = len(parts) > 1 and (is_narrow or (is_integer and op == "avg"))
    starts, values = sorted({start for part in parts for start in part.starts}), []
    for start in starts:
        firsts, slopes, orders, times = zip(*[part.at(start) for part in parts], strict=True)
        values.append((sum(firsts) % PRIME, sum(slopes) % PRIME, hash(orders), max(times) + rounds))
    total = Data(starts, values, parts[0].length)
    return total.times(Fraction(1, len(parts))) if op == "avg" else total


def meaning(op, inputs, lengths, root, reduce_op, sent, dtype):
    """Return what a collective leaves in each rank's output, or ``None`` where it writes nothing."""
    size = len(inputs)
    if op == "barrier":
        return [None] * size
    if op == "all_to_all":
        sent = [counts or [data.length // size] * size for counts, data in zip(sent, inputs, strict=True)]
        rows = [(data, [0, *accumulate(counts)], counts) for data, counts in zip(inputs, sent, strict=True)]
        return [joined(data.cut(at[to], counts[to]) for data, at, counts in rows) for to in range(size)]
    if op in ("broadcast", "scatter"):
        whole = inputs[root]
    else:
        whole = reduced(inputs, reduce_op, dtype) if "reduce" in op else joined(inputs)
    if "scatter" in op:
        return [whole.cut(start, stop - start) for start, stop in pairwise([0, *accumulate(lengths)])]
    is_for_all = op in ("broadcast", "all_reduce", "all_gather")
    return [whole if is_for_all or rank == root else None for rank in range(size)]
