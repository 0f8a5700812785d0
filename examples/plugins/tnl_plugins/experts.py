"""A feed-forward layer: `model.feed_forward=tnl_plugins.experts.Experts model.options.experts=8`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tnl.common.options import NOT_NEGATIVE, POSITIVE, option
from tnl.model.feed_forward import Auxiliary, FeedForward
from tnl.model.layers import linear, linear_flops, stacked_linear
from tnl.model.mixer import OptimizerRole


class Experts(FeedForward):
    """Sends each token to a few small SwiGLUs. To stay short, it computes all of them and weighs the others by 0."""

    @dataclass
    class Options:
        experts: int = option(4, "The number of experts, each of the width model.intermediate_size", POSITIVE)
        active_experts: int = option(2, "How many of them a token uses", POSITIVE)
        balance_loss: float = option(0.01, "The weight of the loss that evens out the experts' loads", NOT_NEGATIVE)
        router_z_loss: float = option(0.001, "The weight of the loss that keeps router logits small", NOT_NEGATIVE)

    def __init__(self, architecture, layer):
        super().__init__()
        self.options = self.options_of(architecture)
        d, width, count = architecture.hidden_size, architecture.intermediate_size, self.options.experts
        self.router = linear(d, count)
        self.up = stacked_linear(d, [width] * 2 * count)  # so that Muon treats each expert's matrices on their own
        self.down = linear(count * width, d)

    def forward(self, x, layout):
        options = self.options
        logits = self.router(x).to(torch.promote_types(x.dtype, torch.float32))
        scores = logits.softmax(-1)
        chosen = F.one_hot(scores.topk(options.active_experts).indices, options.experts).sum(1).to(scores.dtype)
        gate, values = self.up(x).unflatten(1, (options.experts, 2, -1)).unbind(2)
        y = self.down((F.silu(gate) * values * (scores * chosen)[..., None].to(gate.dtype)).flatten(1))

        load = chosen.mean(0) * options.experts / options.active_experts  # 1 for an expert that gets its fair share
        balance, z_loss = (load * scores.mean(0)).sum(), logits.logsumexp(-1).square().mean()
        loss = options.balance_loss * balance + options.router_z_loss * z_loss
        return y, Auxiliary(loss, {"largest_load": load.max(), "top_score": scores.amax(-1).mean()})

    def flops_per_token(self):
        active_share = self.options.active_experts / self.options.experts
        return linear_flops(self.router) + active_share * (linear_flops(self.up) + linear_flops(self.down))

    def optimizer_roles(self):
        return {"router.weight": OptimizerRole.DECAYED}

    @classmethod
    def can_replay(cls, architecture):
        return True

    @classmethod
    def check(cls, architecture, layers):
        if (options := cls.options_of(architecture)).active_experts > options.experts:
            raise ValueError(f"model.options.active_experts must be at most model.options.experts={options.experts}.")
