"""Counts a model's FLOPs on documents of any lengths, cheaply enough to do so at every step."""

import numpy as np

from ...model.modeling import TnlForCausalLM

LENGTHS = np.array([0, *(2**n for n in range(32))])


class FlopsByLength:
    """Interpolates FLOPs between powers of two. That is exact for full attention, and within 8% for a window."""

    def __init__(self, model: TnlForCausalLM) -> None:
        # The average token has half of its document before it.
        self._flops = [model.flops_per_token(context=length / 2) for length in LENGTHS.tolist()]

    def per_token(self, lengths: np.ndarray) -> float:
        """Returns the mean FLOPs per token of documents with these lengths."""
        return float(np.average(np.interp(lengths, LENGTHS, self._flops), weights=lengths))
