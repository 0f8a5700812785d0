"""A model's FLOPs on documents of any lengths, in so little time that every step can ask."""

import numpy as np

from ...model.modeling import TnlForCausalLM

LENGTHS = np.array([0, *(2**n for n in range(32))])


class FlopsByLength:
    """Interpolates between powers of two. That is exact for full attention, and for a window within 8% of its own."""

    def __init__(self, model: TnlForCausalLM) -> None:
        # The average token has half of its document before it.
        self._flops = [model.flops_per_token(context=length / 2) for length in LENGTHS.tolist()]

    def per_token(self, lengths: np.ndarray) -> float:
        """The mean over the tokens of such documents."""
        return float(np.average(np.interp(lengths, LENGTHS, self._flops), weights=lengths))
