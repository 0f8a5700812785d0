"""Describes the parts into which the convolution with SiLU cuts its result."""

from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

REACH = 3  # The convolution reads each token and this many before it.


class Part(NamedTuple):
    """The channels from `first` on that make one result, and what is done to each of their heads after the SiLU."""

    first: int
    width: int
    head_size: int | None  # It is None if nothing is done.
    normalize: bool
    factors: Tensor | None


def parts_of(widths: list[int], unit_size: int | None, factors: Tensor | None) -> list[Part]:
    """Returns the parts that these arguments of `silu_conv` describe."""
    *firsts, last = accumulate(widths[:-1], initial=0)
    size = None if factors is None else widths[-1] // factors.shape[2]
    leading = [Part(first, width, unit_size, unit_size is not None, None) for first, width in zip(firsts, widths)]
    return [*leading, Part(last, widths[-1], size, False, factors)]
