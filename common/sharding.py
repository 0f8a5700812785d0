"""Describes how ZeRO partitions a group of parameters between ranks, each of which holds one flat tensor of it."""

import math
from collections.abc import Sequence
from itertools import accumulate

ALIGNMENT = 2  # ZeRO-1 and ZeRO-2 pad each partition to a multiple of this many values.


class Sharding:
    """The partitioning of parameters with these `sizes` between `ranks`.

    ZeRO-1 and ZeRO-2 concatenate the parameters and give each rank one contiguous range. ZeRO-3 splits `each_parameter`
    into one range for every rank. Both pad at the end, so that all partitions have the same `length`.
    """

    def __init__(self, sizes: Sequence[int], ranks: int, each_parameter: bool = False) -> None:
        self.sizes = list(sizes)
        self.ranks = ranks
        self._each_parameter = each_parameter
        self._lengths = [math.ceil(size / ranks) for size in sizes] if each_parameter else self.sizes
        self._starts = [0, *accumulate(self._lengths)]
        total = self._starts[-1]
        self.length = total if each_parameter else ALIGNMENT * math.ceil(total / (ALIGNMENT * ranks))

    def part(self, rank: int, index: int) -> range:
        """Returns the range of the flattened parameter `index` that a rank holds."""
        first, length = self._first_and_length(rank, index)
        return overlap(range(first, first + length), range(self.sizes[index]))

    def place(self, rank: int, index: int, values: range) -> slice:
        """Returns the slice of a rank's partition that holds its part of these `values` of the parameter `index`.

        If the rank holds none of them, the slice is empty, and lies where they would be in the order of its values.
        """
        first, length = self._first_and_length(rank, index)
        base = self._starts[index] if self._each_parameter else 0
        start, stop = (base + min(max(x - first, 0), length) for x in (values.start, values.stop))
        return slice(start, stop)

    def _first_and_length(self, rank: int, index: int) -> tuple[int, int]:
        """Locates a rank's range relative to the start of a parameter. It may reach past either end of it."""
        if self._each_parameter:
            return rank * self._lengths[index], self._lengths[index]
        return rank * self.length - self._starts[index], self.length


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))
