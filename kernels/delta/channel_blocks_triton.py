# mypy: allow-untyped-defs
"""Factors the decays between a chunk's tokens, so that the delta rule with a decay per channel runs on matmuls.

The chunk is cut into *blocks* of `2^level` tokens, and each block has an *anchor* in its middle. Let x be the log decay
from a token's anchor to the token, which is positive before the anchor. Let the *step* `s_b` be the decay from the
anchor of block b - 1, or from the chunk's start, to that of block b. From token j in block a to token i in block b,

    c_i / c_j = exp(x_i) s_b ... s_(a+1) exp(-x_j)

So `exp(x)` scales the later token of a pair, `exp(-x)` scales the earlier one, and a loop over the blocks applies the
steps. Each chunk, head and slice of channels takes the largest blocks in which those two factors stay within range. In
bf16, log decays down to -5 allow 16 tokens or more. Blocks of one token have x = 0, and so take any decay.

Each sum of log decays is a matmul with a matrix of 1, 0 and -1, its *marks*. None is a difference of two larger sums,
so a slow decay stays precise beside a reset.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tiles_triton import LOG2_ZERO, LOG2E, load_tile
from .forget_gate_triton import log_decay_of

# These bound `|x| / ln 2`. With factors of up to 2^60, gradients from 2^-60 to 2^60 stay within the range of fp32.
BF16_REACH = tl.constexpr(60.0)
FP32_REACH = tl.constexpr(15.0)  # A larger x would be rounded by more than fp32's results allow.

# These index the marks. The last two are those of level 0, and each further level has two more.
FROM_START = tl.constexpr(0)  # gives log c
TO_END = tl.constexpr(1)  # gives log (c_last / c)
FROM_ANCHOR = tl.constexpr(2)  # gives x
BETWEEN_ANCHORS = tl.constexpr(3)  # gives the log of step b in row b


@functools.cache
def marks_of(C: int, operand: torch.dtype, device: torch.device) -> Tensor:
    """Builds all marks `[count, C, C]`. Beside bf16 the logs are summed as fp16, which moves no decay by 2e-4."""
    token = torch.arange(C, device="cpu")[:, None]

    def up_to(last: Tensor) -> Tensor:
        return (last >= token.T).float()

    marks = [up_to(token), 1 - up_to(token)]
    for size in (2**level for level in range(C.bit_length())):
        anchors = token * size + (size - 1) // 2  # Row b has the last token that block b's anchor follows.
        marks += [up_to(token) - up_to(anchors[token[:, 0] // size]), up_to(anchors) - up_to(anchors - size)]
    return torch.stack(marks).to(device, torch.float16 if operand == torch.bfloat16 else torch.float32)


@triton.jit
def load_log2_decays(LOG_DECAY, LOG_RATE, BIAS, stride, real, h, ck, DK: tl.constexpr, FLOOR: tl.constexpr):
    """Returns a tile of `log2 a` in fp32, with zeros outside the chunk. NaN stays NaN."""
    x = load_tile(LOG_DECAY, tl.arange(0, real.shape[0]), stride, real, ck, DK).to(tl.float32)
    g = log_decay_of(x, LOG_RATE, BIAS, h, ck[None, :], DK, FLOOR) * LOG2E
    if FLOOR is None or FLOOR * LOG2E < LOG2_ZERO:
        g = tl.maximum(g, LOG2_ZERO, propagate_nan=tl.PropagateNan.ALL)
    return g if LOG_RATE is None else tl.where(real[:, None] & (ck < DK)[None, :], g, 0.0)


@triton.jit
def choose_level(g, OPERAND: tl.constexpr):
    """Returns the highest level at which even the fastest decay of this tile keeps x within reach."""
    REACH: tl.constexpr = BF16_REACH if tl.bfloat16 == OPERAND else FP32_REACH
    fastest = -tl.min(g)
    level = 0
    for below in tl.static_range(6):
        if g.shape[0] > 2**below:
            level += (fastest * 2**below <= REACH).to(tl.int32)
    return level


@triton.jit
def load_marks(MARKS, index, C: tl.constexpr):
    """Loads one matrix of marks. Computing it would take longer than using it."""
    r = tl.arange(0, C)
    return tl.load(MARKS + index * (C * C) + (r[:, None] * C + r[None, :]))


@triton.jit
def marked_sums(MARKS, index, g, PRECISION: tl.constexpr):
    """Returns the sums of `log2 a` that these marks give."""
    return tl.dot(load_marks(MARKS, index, g.shape[0]), g.to(MARKS.dtype.element_ty), input_precision=PRECISION)


@triton.jit
def block_count(tokens, level):
    return ((tokens - 1) >> level) + 1


@triton.jit
def load_step(STEPS, b, count, ck, DK: tl.constexpr):
    """Returns step b as a row, or ones past the last of `count` blocks."""
    return tl.load(STEPS + b * DK + ck, (b < count) & (ck < DK), other=1.0)[None, :]


@triton.jit
def stepped(x, step, rows):
    """Multiplies the marked rows of x by a step."""
    marked = tl.where(rows, 1.0, 0.0)[:, None]
    return x * (step * marked + (1 - marked))  # This is exact, and takes fewer instructions than a selection.


@triton.jit
def only_block(x, b, level):
    """Keeps the rows of block b, and makes the others zero."""
    return x * tl.where(tl.arange(0, x.shape[0]) >> level == b, 1.0, 0.0).to(x.dtype)[:, None]
