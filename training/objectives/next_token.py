"""The default objective."""

from torch import Tensor

from ...configs.schema import Config
from .base import Head, MicroBatch, Objective


class NextToken(Objective):
    """The cross-entropy of the next token. `train.z_loss` adds to its gradient, but not to the loss that is logged."""

    is_per_token = True
    can_replay = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._z_loss = config.train.z_loss

    def forward(self, hidden: Tensor, head: Head, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        return head.cross_entropy(hidden, batch.targets.flatten(), z_loss=self._z_loss), {}
