# mypy: allow-untyped-defs
"""Overlaps kernels of one stream, with CUDA's programmatic dependent launch on compute capability 9.0 and later.

A kernel that is launched with `overlapped()` may start once the one before it has called `start_next`. In decoding,
each program calls that first, and `wait_for_earlier` before it writes anything or reads anything but a model's weights.
A kernel cannot end before its wait does, so that wait covers all earlier kernels and not only the last.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .backend import INTERPRETED

FIRST_CAPABILITY = 90


def can_overlap() -> bool:
    return not INTERPRETED and triton.runtime.driver.active.get_current_target().arch >= FIRST_CAPABILITY


def overlapped(wanted: bool = True) -> dict[str, bool]:
    """Returns the launch arguments for the current device. The kernel takes OVERLAP, and passes it to those below."""
    return dict.fromkeys(("OVERLAP", "launch_pdl"), wanted and can_overlap())


@triton.jit
def start_next(OVERLAP: tl.constexpr):
    """Lets the next kernel start, once every program of this one has."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_earlier(OVERLAP: tl.constexpr):
    """Waits until the earlier kernels have ended and their writes are visible."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(pointers, OVERLAP: tl.constexpr):
    """Brings memory into L2. That is safe before the wait, because a later write passes through L2 too."""
    if OVERLAP:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)
