"""Gradients cross the network once a step, during its last backward pass, and arrive as one rank would have them."""

import pytest
import torch
from collectives import Tracer
from helpers import compiling_with, slow, worst_error
from ranks import run_ranks
from runs import build

from tnl.training.sharded.buckets import Bucket, BucketReducer
from tnl.training.step.passes import LossWeights, Passes

BF16 = ["train.precision=bf16", "train.micro_batch_size=1"]
DEEP = ["model.num_hidden_layers=6", "model.hidden_size=64", "model.intermediate_size=192"]
FEW_BYTES = 256  # a collective of no more carries losses or norms


def traced(text, *overrides):
    """The number of weights, and the large collectives of a step."""
    torch.compile = compiling_with("aot_eager")
    tracer = Tracer()
    with tracer.listening():
        engine, loader, _ = build(text, *BF16, *DEEP, *overrides)
        trace = tracer.step(engine, loader.batches(1, 0), 0.01)
    count = sum(getattr(x, "ds_numel", x.numel()) for x in engine.model.parameters())
    return count, [collective for collective in trace.collectives if collective.size > FEW_BYTES]


@pytest.mark.parametrize("settings", [slow("train.compile=true model.lrpe_layers=[]"), "train.precision=fp8"])
def test_four_micro_batches_send_each_gradient_once_and_most_of_them_early(text, settings):
    for count, collectives in run_ranks(2, traced, text, "train.batch_size=8", *settings.split()):
        sums = [collective for collective in collectives if collective.kind == "reduce-scatter"]
        assert {collective.micro_batch for collective in collectives} == {4}
        assert sum(collective.size for collective in sums) == 2 * count
        assert sum(collective.size for collective in sums if collective.in_backward) >= 0.8 * 2 * count
        all_reduced_in_fp32_and_gathered = (2 * 4 + 2) * count / 2
        assert sum(collective.sent for collective in collectives) <= 0.6 * all_reduced_in_fp32_and_gathered


@pytest.mark.slow
def test_copies_of_a_sharded_model_exchange_only_each_gradients_share_and_only_once(text):
    settings = ["train.batch_size=8", "parallel.zero_stage=3", "parallel.shard_ranks=2"]
    count, collectives = run_ranks(4, traced, text, *settings)[0]
    between_copies = [collective for collective in collectives if collective.ranks != (0, 1)]
    assert {(x.kind, x.ranks, x.micro_batch) for x in between_copies} == {("all-reduce", (0, 2), 2)}
    assert sum(collective.size for collective in between_copies) == 2 * count / 2


def gradient(text, *overrides):
    """The norm, and the clipped gradient as the first moment has it. One weight has none."""
    from deepspeed.utils import safe_get_full_optimizer_state

    odd_sizes = ["model.intermediate_size=35", "model.norm=rms", "model.decay=learned", "train.segment_len=16"]
    optimizer = ["optimizer.betas=[0,0]", "optimizer.clip=0.1"]
    engine, loader, _ = build(text, *BF16, *odd_sizes, *optimizer, "train.batch_size=6", *overrides)
    engine.model.model.layers[1].mlp_norm.forward = lambda x: x
    # Every micro-batch has the weight that it has on three ranks, or bf16 would round it in another way.
    backward = Passes.backward
    Passes.backward = lambda self, batch, weights, is_last: backward(self, batch, LossWeights(1 / 2, 1 / 2), is_last)
    norm = engine.step(loader.batches(1, 0), 0.01).grad_norm
    found = {name: safe_get_full_optimizer_state(x, "exp_avg") for name, x in engine.model.named_parameters()}
    assert not found.pop("model.layers.1.mlp_norm.weight").any()
    return norm, found


@pytest.mark.parametrize(("precision", "least", "most"), [("fp32", 0, 1e-5), ("bf16", 1e-4, 1e-2)])
def test_three_ranks_get_one_ranks_clipped_gradient_to_the_precision_that_they_send(text, precision, least, most):
    [(summed_norm, expected)] = run_ranks(1, gradient, text)
    for norm, actual in run_ranks(3, gradient, text, f"parallel.gradient_precision={precision}"):
        assert norm == pytest.approx(summed_norm / 3, rel=most)
        assert least <= worst_error(actual, expected) < most


def test_buckets_leave_in_one_order_and_a_late_gradient_is_refused():
    weights = [torch.zeros(1) for _ in range(3)]
    sent = []
    buckets = [Bucket([x], lambda index=index: sent.append(index) or (lambda: None)) for index, x in enumerate(weights)]
    reducer = BucketReducer(buckets, model_order=weights, device=torch.device("cpu"))
    reducer.mark_ready(weights[2])
    reducer.begin_last_pass()
    reducer.mark_ready(weights[1])
    assert sent == []
    reducer.mark_ready(weights[2])
    assert sent == [2, 1]
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        reducer.mark_ready(weights[1])
    reducer.end_pass()
    reducer.finish()
    assert sent == [2, 1, 0]
