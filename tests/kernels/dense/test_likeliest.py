import pytest
import torch
from helpers import DEVICE

from tnl.kernels.dense.likeliest import NOT_FINITE, likeliest


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("vocab", [7, 2500])
def test_the_first_allowed_maximum_wins_and_rows_that_are_not_finite_are_marked(backend, vocab):
    logits, ban = -1 - torch.rand(7, vocab, device=DEVICE), torch.zeros(vocab, device=DEVICE)
    ban[1] = -torch.inf
    logits[0, -1] = 0
    logits[1, [2, 3, -1]] = 5
    logits[2, 1], logits[2, 4] = 9, 8
    logits[3, -2] = torch.nan
    logits[4, 0] = torch.inf
    logits[5] = -torch.inf
    logits[6, 0], logits[6, 5] = -torch.inf, 0
    assert likeliest(logits, ban, backend).tolist() == [vocab - 1, 2, 4, NOT_FINITE, NOT_FINITE, NOT_FINITE, 5]
