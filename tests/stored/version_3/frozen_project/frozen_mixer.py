"""A user's mixer with a frozen matrix, a scalar parameter and a buffer."""

import torch
from torch import nn

from tnl.model.layers import linear
from tnl.model.mixer import Mixer


class Frozen(Mixer):
    def __init__(self, architecture, layer):
        super().__init__()
        self.width = architecture.hidden_size
        self.frozen = linear(self.width, self.width).requires_grad_(False)
        self.out = linear(self.width, self.width)
        self.scale = nn.Parameter(torch.empty(()))
        self.register_buffer("shift", torch.empty(self.width))

    def initial_values(self):
        return {"scale": torch.tensor(0.5), "shift": torch.full((self.width,), 0.125)}

    def mix(self, x, layout, state, want_state):
        state = (x.new_zeros(len(layout.cu_seqlens) - 1, 1),) if want_state else None
        return self.out((self.frozen(x) + self.shift.to(x.dtype)).tanh()) * self.scale, state
