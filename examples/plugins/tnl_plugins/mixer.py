"""A token mixer: `model.mixers=[tnl_plugins.mixer.MovingAverage] model.lrpe_layers=[] model.options.longest=64`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from tnl.common.options import POSITIVE, at_least, option
from tnl.model.layers import linear, stacked_linear
from tnl.model.parts.channel_scan import ChannelScan, at_ends
from tnl.model.parts.sublayer import FusedMixer


class MovingAverage(ChannelScan, FusedMixer):
    """`h_t = a h_{t-1} + (1 - a) v_t` with a learned decay a in each channel, and then `(h * silu(g)) Wo`."""

    @dataclass
    class Options:
        expansion: int = option(1, "The number of channels, as a multiple of the model's width", POSITIVE)
        longest: float = option(256.0, "The initial time constants run from 2 tokens to this many", at_least(2))

    def __init__(self, architecture, layer):
        super().__init__(architecture)
        self.options = self.options_of(architecture)
        self.channels = self.options.expansion * architecture.hidden_size
        self.values_and_gate = stacked_linear(architecture.hidden_size, [self.channels] * 2)
        self.out = linear(self.channels, architecture.hidden_size)
        self.decay_logit = nn.Parameter(torch.empty(self.channels))

    def initial_values(self):
        time_constants = 2 * (self.options.longest / 2) ** torch.linspace(0, 1, self.channels)
        return {"decay_logit": (time_constants - 1).log()}

    def mix_fused(self, sublayer, layout, state, want_state):
        start = None if state is None else state[0]
        v, gate = sublayer.project(self.values_and_gate)[0].chunk(2, -1)
        a = self.decay_logit.to(torch.promote_types(v.dtype, torch.float32)).sigmoid()
        h = self.scan(a, (1 - a) * v, layout, start)
        mixed = sublayer.output((h * F.silu(gate)).to(v.dtype), self.out)
        return mixed, (at_ends(h, layout, start),) if want_state else None

    def empty_state(self, documents, device):
        return (torch.zeros(documents, self.channels, device=device),)
