"""An optimizer: `optimizer.kind=tnl_plugins.lion.Lion optimizer.options.decay=0.98`."""

from dataclasses import dataclass

import torch

from tnl.common.options import BELOW_ONE, option
from tnl.training.optimizers.base import Optimizer


class Lion(Optimizer):
    """Moves each weight by the learning rate, against the sign of its smoothed gradient (arXiv 2302.06675)."""

    @dataclass
    class Options:
        smoothing: float = option(0.9, "The momentum's share of the direction", BELOW_ONE)
        decay: float = option(0.99, "The momentum's share of its own next value", BELOW_ONE)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for shard in group["params"]:
                if shard.grad is None:
                    continue
                if not self.state[shard]:
                    self.state[shard]["momentum"] = torch.zeros_like(shard)
                momentum = self.state[shard]["momentum"]
                direction = shard.grad.lerp(momentum, self.options.smoothing).sign()
                shard.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                momentum.lerp_(shard.grad, 1 - self.options.decay)
