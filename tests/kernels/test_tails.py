"""Ranks that share rows of uneven parts get the tokens before their own, and return those tokens' gradients."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import run_ranks

from tnl.kernels.lightning.split import Split
from tnl.kernels.tails import rank_columns, tails_from_earlier_ranks

LENGTH, RANKS = 8, 3  # shares of 2, 3 and 3 columns
STARTS = torch.tensor([0, 1])  # of each row's one document
SIZES = [1, 3, 4, 20]


def rows_and_weights(size):
    generator = torch.Generator().manual_seed(size)
    rows = torch.randint(1, 9, (2, LENGTH, 5), generator=generator).bfloat16()
    return rows.requires_grad_(), torch.randint(1, 5, (RANKS, 2, size, 5), generator=generator).bfloat16()


def exchange():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    columns = rank_columns(LENGTH, rank, RANKS)
    split = Split(dist.group.WORLD.group_name, edges=None, length=LENGTH, before=(columns.start - STARTS).clamp(min=0))
    results = []
    for size in SIZES:
        rows, weights = rows_and_weights(size)
        tails = tails_from_earlier_ranks(rows[:, columns].flatten(0, 1), size, split)
        results.append((tails.detach(), *torch.autograd.grad(tails, rows, weights[rank])))
    return results


@pytest.mark.slow
def test_tails_shorter_and_longer_than_a_share():
    for size, found in zip(SIZES, zip(*run_ranks(RANKS, exchange))):
        rows, weights = rows_and_weights(size)
        padded = F.pad(rows * (torch.arange(LENGTH) >= STARTS[:, None])[..., None], (0, 0, size, 0))
        expected = torch.stack(
            [padded[:, rank_columns(LENGTH, rank, RANKS).start :][:, :size] for rank in range(RANKS)]
        )
        tails, gradients = map(torch.stack, zip(*found))
        assert torch.equal(tails, expected)
        assert torch.equal(gradients.sum(0), torch.autograd.grad(expected, rows, weights)[0])
