"""The interface of a feed-forward layer. Training, generation and export know such a layer only through it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .component import Component
from .layers import linear_flops
from .layout import Layout


class Auxiliary(NamedTuple):
    """What a feed-forward layer reports in training. The loss and the metrics are scalar means over the call's tokens.

    A run averages them over all tokens of a step. It adds the losses of all layers to its objective, and logs each
    layer's metrics. It sums the `counts` over all tokens of a step, for `count_metrics` and `after_step`.
    """

    loss: Tensor | None = None
    metrics: dict[str, Tensor] | None = None
    counts: Tensor | None = None  # int64, of one shape in every call


class FeedForward(Component):
    """The part of a block that transforms each token on its own. A subclass must define `forward`."""

    is_stepped = False  # A run sets this, as it will call `after_step`. Other trainers, such as TRL's, will not.

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Auxiliary | None]:
        """Transforms `[N, d]`. Recomputation may call it twice for the same tokens, so it must change no state."""
        raise NotImplementedError

    def flops_per_token(self) -> float:
        """Returns all its forward FLOPs for one token. By default, each token passes through every linear layer."""
        return linear_flops(self)

    def routed_parameters(self) -> int:
        """Returns how many of its parameters `parallel.experts` shares between ranks."""
        return 0

    def inactive_parameters(self) -> int:
        """Returns how many of its parameters a token does not pass through."""
        return 0

    def count_metrics(self, counts: Tensor) -> dict[str, Tensor]:
        """Returns scalar metrics of a step's summed `Auxiliary.counts`."""
        return {}

    def after_step(self, counts: Tensor) -> None:
        """Updates buffers in place from those counts, which are the same on all ranks. A skipped step does not."""

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Returns what the run's summary calls the layer's own kernels, if it has any."""
        return None
