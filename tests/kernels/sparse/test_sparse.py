"""Sparse attention equals a masked softmax in fp64, and its selector finds the same best blocks everywhere."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from ahead_of_time import SHARED_BYTES
from helpers import BOUND, DEVICE, PATHS, bounds, error, slow, surrounded_by_nan
from launches import launches_of

from tnl.kernels.sparse.attention import sparse_attention
from tnl.kernels.sparse.budget import LANES, Budget
from tnl.kernels.sparse.reference import reference_attention, reference_block_scores
from tnl.kernels.sparse.selection import pick_blocks, pick_blocks_in_cache
from tnl.kernels.sparse.step import sparse_step, store_token
from tnl.kernels.window.attention import key_spans

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")

SMALL = Budget(window=16, picks=4, block=16)
SHIPPED = Budget(window=1024, picks=16, block=64)


class Documents:
    """Random packed documents, of which only the last `queries` tokens ask. The tensors lie in NaN-filled storage."""

    def __init__(self, lengths, dtype, queries=None, heads=2, key_heads=1, size=8):
        self.lengths, self.queries = lengths, queries or lengths
        shapes = [(sum(self.queries), heads), (sum(lengths), key_heads), (sum(lengths), key_heads)]
        self.q, self.k, self.v = (surrounded_by_nan(1, *shape, size, dtype=dtype)[0] for shape in shapes)
        self.spans = key_spans(bounds(*self.queries), bounds(*lengths), total=len(self.q))

    def picks(self, budget, backend):
        return pick_blocks(self.q, self.k, *self.spans, budget, backend)

    def results(self, picks, budget, backend, do):
        inputs = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
        o = sparse_attention(*inputs, picks, *self.spans, budget, backend)
        return o.detach(), *torch.autograd.grad(o, inputs, do)

    def assert_right(self, picks, budget, backend):
        """Compares o, dq, dk and dv, each on its own, with those of each document alone."""
        do = torch.randn_like(self.q)
        q, k, v = exact = [x.double().requires_grad_() for x in (self.q, self.k, self.v)]
        documents = zip(q.split(self.queries), k.split(self.lengths), v.split(self.lengths), picks.split(self.queries))
        o = torch.cat([reference_attention(*document, budget) for document in documents])
        expected = (o, *torch.autograd.grad(o, exact, do.double()))
        errors = [error(*pair) for pair in zip(self.results(picks, budget, backend, do), expected, strict=True)]
        assert all(found < BOUND[do.dtype] for found in errors), errors


def case(dtype):
    """Returns packed documents around the edges of a budget, and that budget: on a GPU, those of the presets."""
    if dtype == torch.bfloat16:
        return Documents([1, 0, 4000, 63, 2049, 2048, 3001], dtype, heads=4, key_heads=2, size=128), SHIPPED
    return Documents([1, 0, 150, 7, 81], dtype), SMALL


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_packed_documents_equal_the_reference(backend, dtype):
    documents, budget = case(dtype)
    documents.assert_right(documents.picks(budget, backend), budget, backend)


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_every_query_may_pick_one_block(backend, dtype, monkeypatch):
    """The other numbers are no far blocks. That block needs several tasks, and each key head a launch of its own."""
    monkeypatch.setattr("tnl.kernels.sparse.attention_triton.PARTS_BYTES", 1)
    if dtype == torch.bfloat16:
        documents, budget = case(dtype)
    else:
        documents, budget = Documents([120], dtype, queries=[50], key_heads=2), SMALL
        for module in ("pairs", "attention_triton"):
            monkeypatch.setattr(f"tnl.kernels.sparse.{module}.TASK_PAIRS", 24)
    numbers = torch.tensor([-1, 1, 1000, *[-7] * (budget.picks - 3)], dtype=torch.int32, device=DEVICE)
    documents.assert_right(numbers.expand(*documents.q.shape[:2], -1), budget, backend)


@pytest.mark.parametrize(("backend", "dtype"), [PATHS[0], slow(*PATHS[1].values)])
@pytest.mark.parametrize(
    ("size", "heads", "key_heads", "budget"), [(20, 3, 1, Budget(64, 12, 32)), slow(256, 2, 2, Budget(64, 4, 64))]
)
def test_other_shapes_with_more_keys_than_queries(size, heads, key_heads, budget, backend, dtype):
    documents = Documents([700, 3, 449, 600], dtype, [65, 3, 2, 1], heads, key_heads, size)
    picks = documents.picks(budget, backend)
    assert torch.equal(picks, documents.picks(budget, "torch"))
    documents.assert_right(picks, budget, backend)


def test_a_document_that_fits_the_budget_gets_plain_causal_attention():
    documents = Documents([SMALL.keys + 1], torch.float32, key_heads=2)
    q, k, v = documents.q, documents.k, documents.v
    o = sparse_attention(q, k, v, documents.picks(SMALL, "auto"), *documents.spans, SMALL)
    causal = F.scaled_dot_product_attention(*(x.transpose(0, 1).double() for x in (q, k, v)), is_causal=True)
    assert error(o[:-1], causal.transpose(0, 1)[:-1]) < 1e-5 < error(o[-1], causal[:, -1])


def test_the_picks_are_the_best_blocks_of_each_lane_up_to_rounding():
    """The scores have a standard deviation of 1, and int8 moves one by about 0.015."""
    documents, budget = Documents([1536], torch.float32, heads=4, key_heads=2, size=64), Budget(32, 8, 16)
    picks = documents.picks(budget, "torch").long()
    assert (picks[: budget.keys] == -1).all()
    scores = reference_block_scores(documents.q, documents.k, budget)[budget.keys :]
    best = scores.unflatten(2, (-1, LANES)).topk(budget.picks // LANES, 2).values.flatten(2)
    found = scores.gather(2, picks[budget.keys :])
    assert (best - found).abs().max() < 0.1
    assert (best == found).double().mean() > 0.95
    assert (picks[budget.keys :].sort().values.diff() > 0).all()


def test_one_matching_key_is_found_at_any_depth():
    """Each query has one key that outscores all others, among the 63 random ones of its block."""
    documents = Documents([16_384], torch.float32, queries=[200], heads=1, size=128)
    needles = torch.randperm(15_000, device=DEVICE)[:200]
    documents.k[needles] = documents.q
    assert (documents.picks(SHIPPED, "torch")[:, 0] == needles[:, None] // SHIPPED.block).any(1).all()


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_the_picks_are_the_same_packed_alone_and_before_later_tokens_exist(backend, dtype):
    """A later key is far larger than the rest, and two blocks are equal, so that their scores tie."""
    documents, budget = case(dtype)
    q, k = (x.split(documents.lengths)[2] for x in (documents.q, documents.k))
    known = len(k) - 30
    k[known] *= 1000
    k[: budget.block] = k[LANES * budget.block :][: budget.block]
    packed = documents.picks(budget, backend)
    assert torch.equal(packed, documents.picks(budget, "torch"))
    spans = key_spans(bounds(20), bounds(known), total=20)
    alone = pick_blocks(q[known - 20 : known], k[:known], *spans, budget, backend)
    assert torch.equal(alone, packed.split(documents.lengths)[2][known - 20 : known])


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_decoding_has_the_picks_and_the_outputs_of_a_whole_pass(backend, dtype):
    budget, heads = (SHIPPED, (4, 2, 128)) if dtype == torch.bfloat16 else (Budget(32, 8, 16), (2, 1, 8))
    lengths = [1, budget.keys, budget.keys + 1, 2 * budget.keys + 5]
    documents = Documents(lengths, dtype, [1] * len(lengths), *heads)
    keys, values = documents.k.split(lengths), documents.v.split(lengths)
    cache = torch.full((len(lengths), lengths[-1], 2 * heads[1], heads[2]), 99, dtype=dtype, device=DEVICE)
    for row, k, v in zip(cache, keys, values):
        row[: len(k) - 1] = torch.cat([k, v], 1)[:-1]
    positions = torch.tensor(lengths, device=DEVICE) - 1
    store_token(cache, *(torch.stack([x[-1] for x in parts]) for parts in (keys, values)), positions)
    picks = pick_blocks_in_cache(documents.q, cache, positions, budget, backend)
    assert torch.equal(picks, documents.picks(budget, "torch"))
    expected = [reference_attention(*row, budget) for row in zip(documents.q.split(1), keys, values, picks.split(1))]
    assert error(sparse_step(documents.q, cache, picks, positions, budget, backend), torch.cat(expected)) < BOUND[dtype]


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (Budget(48, 4, 48), "A block must"),
        (Budget(24, 4, 16), "The window must"),
        (Budget(16, 6, 16), "The picks must"),
    ],
)
def test_a_budget_that_the_kernels_cannot_take_is_refused(budget, message):
    with pytest.raises(ValueError, match=message):
        Documents([5], torch.float32).picks(budget, "auto")


def test_every_launch_is_on_the_device_of_its_inputs():
    documents = Documents([90], torch.float32)
    cache, positions = documents.k.new_zeros(90, 1, 2, 8), documents.spans[0].long()

    def launch_all():
        documents.results(documents.picks(SMALL, "triton"), SMALL, "triton", documents.q)
        picks = pick_blocks_in_cache(documents.q, cache, positions, SMALL, "triton")
        sparse_step(documents.q, cache, picks, positions, SMALL, "triton")

    with mock.patch("tnl.kernels.relaunch._Relaunched.__getitem__"):  # On a GPU, it would cache the window's stubs.
        assert {guards for _, _, guards in launches_of(launch_all)} == {1}


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_meta_device_predicts_what_is_saved_for_the_backward_pass(backend):
    def saved_shapes(*tensors):
        q, k, start, stop = tensors
        o = sparse_attention(
            q.requires_grad_(), k, k, pick_blocks(q, k, start, stop, SMALL), start, stop, SMALL, backend
        )
        return [(x.shape, x.dtype) for x in o.grad_fn.saved_tensors]

    documents = Documents([200], torch.float32, queries=[3])
    tensors = (documents.q.clone(), documents.k, *documents.spans)
    assert saved_shapes(*(x.to("meta") for x in tensors)) == saved_shapes(*tensors)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [86, 90])
def test_the_launch_settings_fit_in_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parents[2] / "compile_sparse.py", str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    sizes = json.loads(result.stdout)
    assert 0 < sizes["pair_gradients_kernel"] <= max(sizes.values()) <= SHARED_BYTES[capability], sizes


def on_a_gpu(lengths, **heads):
    return Documents(lengths, torch.bfloat16, **{"heads": 4, "key_heads": 2, "size": 128} | heads)


def both_passes(documents):
    return documents.results(documents.picks(SHIPPED, "triton"), SHIPPED, "triton", documents.q)


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_same_bits_for_other_documents():
    recorded, other = on_a_gpu([20_000]), on_a_gpu([15_001, 4999])
    expected = both_passes(other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both_passes(recorded)
    for target, source in zip(*((x.q, x.k, x.v, *x.spans) for x in (recorded, other))):
        target.copy_(source)
    for _ in range(3):
        graph.replay()
        assert all(map(torch.equal, results, expected))


@pytest.mark.gpu
def test_the_last_document_of_more_than_2_to_the_31_values_equals_itself_alone():
    """Its parts lie past 2^31 values too."""
    lengths = [4096] * (2**9 + 1)
    documents = on_a_gpu([1])
    documents.q = torch.randn(sum(lengths), 8, 128, dtype=torch.bfloat16, device=DEVICE)
    documents.k = documents.v = documents.q[:, :4].contiguous()
    budget = Budget(64, 4, 64)

    def last_document(lengths):
        documents.spans = key_spans(bounds(*lengths), bounds(*lengths), total=sum(lengths))
        results = documents.results(documents.picks(budget, "triton"), budget, "triton", documents.q)
        return [x[-4096:].clone() for x in results]

    together = last_document(lengths)
    documents.q, documents.k, documents.v = (x[-4096:] for x in (documents.q, documents.k, documents.v))
    assert all(map(torch.equal, together, last_document([4096])))


@pytest.mark.gpu
def test_a_new_length_compiles_nothing():
    from triton import JITFunction

    from tnl.kernels.sparse import attention_triton, selection_triton

    kernels = [x for module in (attention_triton, selection_triton) for x in vars(module).values()]

    def variants_after(lengths):
        for length in lengths:
            both_passes(on_a_gpu([length]))
        device = torch.cuda.current_device()
        return [len(kernel.device_caches[device][0]) for kernel in kernels if isinstance(kernel, JITFunction)]

    assert variants_after([3000]) == variants_after(range(1, 5000, 101))
