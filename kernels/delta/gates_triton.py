# mypy: allow-untyped-defs
"""Defines the *gates* of a chunk and head, which are all the factors on its tokens, stored as rows of C values.

`prepare_kernel` writes them once. They include the scale and the normalisation, so q and k are never rewritten.
c is the product of the chunk's decays up to a token, as in `passes.py`.
"""

import triton
import triton.language as tl

from ..tiles_triton import CHUNK_BITS
from .settings import GATE_ROWS

ROWS = tl.constexpr(GATE_ROWS)
BETA = tl.constexpr(0)
Q_FACTOR = tl.constexpr(1)  # the scale, divided by q's norm if q is normalised
K_FACTOR = tl.constexpr(2)  # 1, divided by k's norm if k is normalised
READ = tl.constexpr(3)  # Q_FACTOR c, which scales what a query reads from the entering state
ERASE = tl.constexpr(4)  # K_FACTOR c, which scales what a key reads from the entering state
WRITE = tl.constexpr(5)  # K_FACTOR c_last / c, which scales what a key adds to the leaving state
TICKS = tl.constexpr(6)  # log2 c as the bits of a fixed-point int32, so that differences stay exact next to a reset
WHOLE = tl.constexpr(7)  # the values that belong to the whole chunk

# These are the places within the row WHOLE.
LOG2_DECAY = tl.constexpr(0)  # log2 c_last
DECAY = tl.constexpr(1)  # c_last
DECAY_MINUS_1 = tl.constexpr(2)  # c_last - 1


@triton.jit
def load_gate(GATES, ROW: tl.constexpr, C: tl.constexpr):
    return tl.load(GATES + ROW * C + tl.arange(0, C))


@triton.jit
def store_gate(GATES, ROW: tl.constexpr, C: tl.constexpr, x):
    tl.store(GATES + ROW * C + tl.arange(0, C), x)


@triton.jit
def pair_decays(ticks, C: tl.constexpr):
    """Returns the decays `D[i, j]` between a chunk's tokens, from their int32 ticks."""
    r = tl.arange(0, C)
    gap = tl.minimum(ticks[:, None] - ticks[None, :], 0)
    return tl.where(r[:, None] >= r[None, :], tl.exp2(gap.to(tl.float32) * (1 / 2**CHUNK_BITS)), 0.0)
