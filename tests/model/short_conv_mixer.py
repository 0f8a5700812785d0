"""A plain mixer, which `test_own_mixer.py` copies into a package outside the repository."""

import torch
import torch.nn.functional as F
from torch import nn

from tnl.model.layers import linear
from tnl.model.mixer import Mixer, OptimizerRole

MEMORY = 3  # earlier tokens that each one sees


class ShortConv(Mixer):
    """`(conv(x Wv) * silu(x Wg)) Wo`. Its state is each document's last values of `x Wv`."""

    def __init__(self, architecture, layer):
        super().__init__()
        d = architecture.hidden_size
        self.up = linear(d, 2 * d)
        self.conv = nn.Conv1d(d, d, MEMORY + 1, groups=d, bias=False)
        self.out = linear(d, d)

    def mix(self, x, layout, state, want_state):
        v, gate = self.up(x).chunk(2, -1)
        documents = len(layout.cu_seqlens) - 1
        (earlier,) = state or self.empty_state(documents, x.device)
        # One row, in which each document follows its own earlier values, so that none sees another.
        gaps = torch.arange(documents * MEMORY, device=x.device).view(documents, MEMORY)
        tokens = torch.arange(len(x), device=x.device) + MEMORY * layout.token_documents()
        row = v.new_zeros(len(x) + documents * MEMORY, v.shape[1])
        row = row.index_put((layout.cu_seqlens[:-1, None] + gaps,), earlier.to(v.dtype))
        row = row.index_put((tokens + MEMORY,), v)
        mixed = self.out(self.conv(row.T[None])[0].T[tokens] * F.silu(gate))
        return mixed, (row[layout.cu_seqlens[1:, None] + gaps].float(),) if want_state else None

    def empty_state(self, documents, device):
        return (torch.zeros(documents, MEMORY, self.out.in_features, device=device),)

    def optimizer_roles(self):
        return {"conv.weight": OptimizerRole.UNDECAYED}
