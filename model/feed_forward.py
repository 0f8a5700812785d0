"""The interface of a feed-forward layer. Training, generation and export know such a layer only through it."""

from typing import NamedTuple

from torch import Tensor

from .component import Component
from .layers import linear_flops
from .layout import Layout


class Auxiliary(NamedTuple):
    """What a feed-forward layer reports in training. Each value is a scalar, and a mean over the tokens of the call.

    A run averages the values over all tokens of a step. It adds the losses of all layers to its objective, and logs
    each layer's metrics.
    """

    loss: Tensor | None = None
    metrics: dict[str, Tensor] | None = None


class FeedForward(Component):
    """The part of a block that transforms each token on its own. A subclass must define `forward`."""

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Auxiliary | None]:
        """Transforms `[N, d]`. Recomputation may call it twice for the same tokens, so it must change no state."""
        raise NotImplementedError

    def flops_per_token(self) -> float:
        """Returns all its forward FLOPs for one token. By default, each token passes through every linear layer."""
        return linear_flops(self)
