"""Rotary embeddings for softmax attention: which channels they turn, how fast, and how they are stretched."""

import math

from torch import Tensor

from ..architecture import Architecture
from ..layers import Constant, cos_sin

# YaRN (arXiv 2309.00071) keeps the frequencies that turn more often than the first of these within the original
# context, slows those that turn less often than the second, and blends in between. They are transformers' defaults.
YARN_TURNS = (32, 1)
LLAMA3_TURNS = (4, 1)  # Llama 3 does the same between these, but blends by the number of turns, not by its logarithm.


def head_size(architecture: Architecture) -> int:
    return architecture.softmax_head_size or architecture.head_size


def head_size_keys(architecture: Architecture) -> str:
    """Names the keys that set the size of a softmax head."""
    is_stated = architecture.softmax_head_size is not None
    return "model.softmax_head_size" if is_stated else "model.hidden_size or model.num_attention_heads"


def rotary_size(architecture: Architecture) -> int:
    """Returns how many channels of a head are rotated."""
    return int(head_size(architecture) * architecture.rotary_fraction)


class Rotary(Constant):
    """Holds the frequencies of `size` channels, in turns per token. There are none in a layer without positions."""

    def __init__(self, architecture: Architecture, size: int | None = None) -> None:
        size = rotary_size(architecture) if size is None else size
        frequencies = [architecture.rope_base ** (-i / size) / math.tau for i in range(0, size, 2)]
        factor, is_yarn = architecture.rope_factor, architecture.rope_stretch == "yarn"
        if factor > 1:
            blends = (_yarn_blends if is_yarn else _llama3_blends)(frequencies, architecture)
            frequencies = [x * (1 - blend + blend / factor) for x, blend in zip(frequencies, blends)]
        super().__init__(frequencies)
        self.amplitude = 1 + 0.1 * math.log(factor) if is_yarn else 1  # YaRN sharpens attention as it stretches.

    def waves(self, positions: Tensor) -> Tensor:
        """Returns the factors that rotate each pair of channels, `[N, 2, pairs]`: the cosines, and the sines."""
        waves = cos_sin(positions, self())
        return waves if self.amplitude == 1 else waves * self.amplitude


def _yarn_blends(frequencies: list[float], architecture: Architecture) -> list[float]:
    """Returns how much YaRN slows each frequency, from 0 for not at all to 1 for the whole factor."""
    assert architecture.rope_original_length is not None
    pairs, turns_of_first = len(frequencies), architecture.rope_original_length / math.tau
    fast, slow = (pairs * math.log(turns_of_first / turns, architecture.rope_base) for turns in YARN_TURNS)
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
    return [min(max((pair - low) / (high - low or 1e-3), 0), 1) for pair in range(pairs)]


def _llama3_blends(frequencies: list[float], architecture: Architecture) -> list[float]:
    """Returns how much Llama 3 slows each frequency, from 0 for not at all to 1 for the whole factor."""
    assert architecture.rope_original_length is not None
    fast, slow = LLAMA3_TURNS
    return [min(max((fast - x * architecture.rope_original_length) / (fast - slow), 0), 1) for x in frequencies]


def check_rotary(architecture: Architecture) -> None:
    size, fraction = rotary_size(architecture), architecture.rotary_fraction
    if fraction == 1 and size % 2:
        raise ValueError(
            f"Rotary embeddings need an even head size, not {size}. Change {head_size_keys(architecture)}."
        )
    if size % 2 or (size == 0 and fraction > 0):
        raise ValueError(
            f"Rotary embeddings turn pairs of channels, and model.rotary_fraction={fraction} of a head's "
            f"{head_size(architecture)} is {size}. Choose a fraction that is an even number above 0, or 0 for none."
        )
    check_yarn(architecture)


def check_yarn(architecture: Architecture) -> None:
    if architecture.rope_factor > 1 and architecture.rope_original_length is None:
        raise ValueError(
            f"model.rope_factor={architecture.rope_factor} stretches a context. Set model.rope_original_length to the "
            "length that the model has been trained at."
        )
    if architecture.rope_factor > 1 and architecture.rope_base <= 1:
        raise ValueError(f"model.rope_factor needs a model.rope_base above 1, not {architecture.rope_base}.")
