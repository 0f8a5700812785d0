"""The spans and the pairs of a chunk's levels, which the package's docstring explains."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

CHUNKS = {"torch": 32, "triton": 64}  # the tokens of a chunk, by the backend


class Levels(NamedTuple):
    """Matrices of ones and zeros."""

    spans: Tensor  # [levels, C, C]: row t marks the logs that are in the sum of token t
    pairs: Tensor  # [levels, C, C], symmetric: it marks two tokens that lie in the two halves of one block
    from_start: Tensor  # [C, C]: the spans from the chunk's start up to each token
    to_end: Tensor  # [C, C]: those from after each token to the chunk's end


@functools.cache
def levels_of(chunk: int, dtype: torch.dtype, device: torch.device) -> Levels:
    """Builds the matrices for a chunk of this many tokens."""
    level = torch.arange(chunk.bit_length() - 1, device="cpu")[:, None, None]
    other = torch.arange(chunk, device="cpu")
    token = other[:, None]
    is_later = (token >> level) % 2 == 1
    halves_apart = (token ^ other) >> level
    spans = (halves_apart == 0) & torch.where(is_later, other <= token, other > token)
    marks = Levels(spans=spans, pairs=halves_apart == 1, from_start=other <= token, to_end=other > token)
    return Levels(*(x.to(device, dtype) for x in marks))


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of a chunk's scores for inputs of this dtype. Scores outgrow fp16's range."""
    return torch.float32 if dtype == torch.float16 else dtype
