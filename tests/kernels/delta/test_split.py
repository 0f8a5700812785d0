"""Rows that are split between ranks give the outputs and gradients of whole ones."""

import pytest
import torch
import torch.distributed as dist
from delta_cases import random_inputs
from helpers import error
from ranks import run_ranks

from tnl.data.sampling.stream import Batch
from tnl.kernels.delta.reference import recurrent_delta_rule
from tnl.kernels.delta_rule import gated_delta_rule
from tnl.kernels.lightning.split import Split
from tnl.training.step.slices import cut

T = 30
CUTS = [0, 7, 18, T]
# The first row is one document. In the second, one starts at the last cut and another inside the last slice.
BOUNDS = torch.tensor([0, T, T + 18, T + 25, 2 * T])


def split_errors(per_channel):
    """Of both backends' outputs and gradients, on one of three ranks whose slices differ in length."""
    lo, hi = CUTS[dist.get_rank()], CUTS[dist.get_rank() + 1]
    torch.manual_seed(0)
    tokens = [x.requires_grad_() for x in random_inputs(B=2, T=T, V=8, slope=0.03, per_channel=per_channel)[:5]]
    do = torch.randn_like(tokens[2])
    whole, _ = recurrent_delta_rule(*(x.flatten(0, 1)[None] for x in tokens), cu_seqlens=BOUNDS)
    whole = whole.view_as(do)
    expected = [x[:, lo:hi] for x in (whole, *torch.autograd.grad(whole, tokens, do.double()))]

    ids = torch.zeros(2, T, dtype=torch.long)
    part = cut(Batch(ids, ids, BOUNDS), lo, hi, reset_documents=True, device=torch.device("cpu"))
    options = {"cu_seqlens": part.layout.cu_seqlens, "split": Split(dist.group.WORLD.group_name, part.edges)}
    found = []
    for backend in ("torch", "triton"):
        own = [x[:, lo:hi] for x in tokens]
        o, _ = gated_delta_rule(*(x.flatten(0, 1)[None] for x in own), backend=backend, **options)
        o = o.view_as(own[2])
        found += map(error, (o, *torch.autograd.grad(o, own, do[:, lo:hi])), expected)
    return found


def errors_of_both_decays():
    dist.init_process_group("gloo")
    found = split_errors(per_channel=False) + split_errors(per_channel=True)
    dist.barrier()
    return found


@pytest.mark.slow
def test_three_ranks_share_rows_and_their_documents():
    assert torch.tensor(run_ranks(3, errors_of_both_decays)).max() < 1e-5
