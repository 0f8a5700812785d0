"""The sparse layer gives the numbers of one plain pass however it is called, on documents well past its budget."""

import pytest
import torch
from families import MODELS
from helpers import DEVICE, error, gradients, slow, small_model, worst_error
from ranks import run_ranks
from runs import column, train

from tnl.configs.catalogue import sizes
from tnl.configs.load import compose
from tnl.data.tokenizer import load_tokenizer
from tnl.inference.engine import Engine
from tnl.inference.requests import Sampling
from tnl.kernels.sparse.reference import reference_attention
from tnl.kernels.sparse.selection import pick_blocks
from tnl.model.decoding.cache import TnlCache
from tnl.model.decoding.slots import Slots
from tnl.model.decoding.step import advance
from tnl.model.layout import Layout
from tnl.training.huggingface.export import export
from tnl.training.planning.memory import meta_model

BUDGET = 80  # of MODELS["sparse"]


@pytest.fixture
def model():
    return small_model(*MODELS["sparse"])


@torch.no_grad()
def test_the_layer_is_the_reference_on_normed_heads_without_positions(model):
    mixer, x = model.model.layers[1].mixer, torch.randn(200, 64)
    q, k, v = mixer.qkv(x).view(200, 4, 32).split([2, 1, 1], 1)
    q, k = (torch.rms_norm(y, [32], 1 + offset, 1e-6) for y, offset in zip((q, k), mixer.gain_offset))
    picks = pick_blocks(q, k, torch.zeros(200).int(), torch.arange(1, 201).int(), mixer.budget)
    o = reference_attention(q, k, v, picks, mixer.budget).flatten(1).float()
    actual, _ = mixer(x, mixer.prepare(Layout.of_rows(1, 200, None, x.device)), None, False)
    assert error(actual, mixer.out(o * mixer.gate(x).sigmoid())) < 1e-5


@torch.no_grad()
def test_it_is_a_full_softmax_layer_up_to_its_budget_and_no_further(model):
    full = small_model(*MODELS["sparse"], "model.mixers=[linear,softmax]")
    full.load_state_dict(model.state_dict())
    ids = torch.randint(384, (1, 200))
    expected, logits = full(ids).logits, model(ids).logits
    assert error(model(ids[:, :BUDGET]).logits, expected[:, :BUDGET]) < 1e-5
    assert error(logits[:, :BUDGET], expected[:, :BUDGET]) < 1e-5 < 1e-3 < error(logits, expected)


@torch.no_grad()
def test_packed_documents_equal_separate_ones(model):
    ids, lengths = torch.randint(384, (1, 450)), [7, 201, 1, 81, 160]
    packed = model(ids, cu_seqlens=torch.tensor([0, *lengths]).cumsum(0)).logits
    assert error(packed, torch.cat([model(document).logits for document in ids.split(lengths, 1)], 1)) < 1e-5


@torch.no_grad()
def test_padded_rows_go_on_from_a_cache_and_then_from_slots(model):
    """Each row crosses the budget or the edge of a block on the way, and one gets no token in the second call."""
    ids, mask = torch.randint(384, (3, 200)), torch.ones(3, 200, dtype=torch.bool)
    mask[1, :115] = mask[2, 150:190] = False
    cache = TnlCache()
    calls = [slice(0, 150), slice(150, 190)]
    logits = [model(ids[:, part], attention_mask=mask[:, part], past_key_values=cache).logits for part in calls]
    slots = Slots.empty(model.model.layers, 3, 203, ids.device)
    for row, length in enumerate(cache.offsets.tolist()):
        slots.fill(row, model.model.layers, [tuple(x[row : row + 1] for x in state) for state in cache.states], length)
    logits += [advance(model, token, slots)[:, None] for token in ids[:, 190:].T]
    for row, found in enumerate(torch.cat(logits, 1)):
        assert error(found[mask[row]], model(ids[row, mask[row]][None]).logits[0]) < 1e-5


@torch.no_grad()
def test_the_decoder_scores_long_prompts_as_the_whole_pass_does(model):
    engine = Engine(model, load_tokenizer("bytes"), batch_size=2, max_length=300)
    jobs = [engine.job(torch.randint(384, (length,)).tolist(), Sampling(6, logprobs=0)) for length in (250, 77, 140)]
    for completion in engine.run(jobs):
        ids = torch.tensor([[*completion.prompt, *completion.tokens]])
        expected = model(ids[:, :-1]).logits[0, -len(completion.tokens) :].log_softmax(-1).max(-1)
        assert completion.tokens == expected.indices.tolist()
        assert error(torch.tensor([score.logprob for score in completion.scores]), expected.values) < 1e-5


@pytest.mark.slow
@torch.no_grad()
def test_a_static_cache_generates_the_same_tokens(model):
    ids = torch.randint(384, (2, 120))
    static = model.generate(ids, max_new_tokens=12, cache_implementation="static")
    assert torch.equal(static, model.generate(ids, max_new_tokens=12, use_cache=False))


def train_and_export(text, folder, precision):
    rows = ["train.seq_len=192", "data.reset_documents=false"]
    train(text, folder / "run", *MODELS["sparse"], *rows, f"train.precision={precision}")
    export(folder / "run", folder / "export")  # which compares the logits of the export's own code with ours


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_it_learns_on_rows_past_its_budget_and_exports(text, tmp_path, precision):
    run_ranks(1, train_and_export, text, tmp_path, precision)
    assert column(tmp_path / "run", "val_loss")[-1] < column(tmp_path / "run", "loss")[0] - 1


@pytest.mark.slow
@pytest.mark.parametrize("level", ["elementwise", "full"])
def test_recomputation_and_compilation_change_no_gradient(model, level):
    ids = torch.randint(384, (2, 150))
    expected = gradients(model, model(ids, targets=ids).loss)
    model.set_recompute(level)
    assert worst_error(gradients(model, model(ids, targets=ids).loss), expected) < 1e-6
    torch.compiler.reset()
    model.model.layers[1].compile_whole(backend="aot_eager")
    assert worst_error(gradients(model, model(ids, targets=ids).loss), expected) < 1e-5


@pytest.mark.gpu
@torch.no_grad()
def test_decoding_in_a_cuda_graph_follows_the_whole_pass_in_bf16(model):
    """Rounding changes a few picks, so this compares them as it would two models."""
    model, ids = model.to(DEVICE, torch.bfloat16), torch.randint(384, (2, 160), device=DEVICE)
    slots, token = Slots.empty(model.model.layers, 2, 160, DEVICE), ids[:, 0].clone()
    logits = [advance(model, token, slots)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = advance(model, token, slots)
    for following in ids.T[1:]:
        token.copy_(following)
        graph.replay()
        logits.append(result.clone())
    assert error(torch.stack(logits, 1), model(ids).logits) < 0.05


def test_the_flops_are_those_of_the_keys_that_a_document_sees(model):
    for length in (50, 300, 100_000):
        keys = (torch.arange(length).double() + 0.5).clamp(max=BUDGET).mean()
        assert model.model.layers[1].mixer.flops_per_token(context=length / 2) == pytest.approx(4 * 64 * keys)


@pytest.mark.parametrize("size", [size if size == "tiny" else slow(size) for size in sizes()])
def test_the_family_has_the_weights_of_the_windowed_one(size):
    models = (compose([f"model={name}_{size}", "model.vocab_size=384"]).model for name in ("sparse", "windowed"))
    sparse, windowed = ({name: x.shape for name, x in meta_model(x).state_dict().items()} for x in models)
    assert sparse == windowed
