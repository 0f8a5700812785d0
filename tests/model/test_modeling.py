"""Our models take the calls of transformers' LLaMA. With its architecture and weights, they give its results."""

import copy
import functools
import inspect

import pytest
import torch
import transformers
from helpers import error, small_model
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DataCollatorWithFlattening, LlamaForCausalLM

from tnl.model.convert.llama import llama_config, to_llama_weights
from tnl.model.decoding.generation import CACHE
from tnl.model.layout import Layout
from tnl.model.modeling import TnlForCausalLM

IDS = torch.randint(384, (2, 8), generator=torch.Generator().manual_seed(0))
ONES = torch.ones_like(IDS)
COLUMNS = torch.arange(8)[None]
PADDED = (torch.tensor([[3], [0]]) <= COLUMNS).long()
RESTARTING = COLUMNS % 4
CAUSAL = torch.ones(2, 1, 8, 8, dtype=torch.bool).tril()
TWO_BLOCKS = CAUSAL & (COLUMNS.T // 4 == COLUMNS // 4)
MIXERS = pytest.mark.parametrize(
    "overrides",
    [
        ("model.mixers=[linear,softmax]",),
        ("model.mixers=[hgrn,tnn]", "model.lrpe_layers=[]", "data.reset_documents=false"),
    ],
    ids=["linear and softmax", "hgrn and tnn"],
)
CALLS = {
    "plain": {},
    "no cache": {"use_cache": False},
    "cache": {"use_cache": True},
    "tuple": {"return_dict": False, "output_hidden_states": True},
    "nothing asked": dict.fromkeys(["position_ids", "use_cache", "output_attentions", "output_hidden_states"]),
    "unused": {"token_type_ids": ONES, "output_attentions": False, "is_causal": True, "output_router_logits": False},
    "hidden states": {"output_hidden_states": True},
    "shifted positions": {"position_ids": COLUMNS + torch.tensor([[5], [90]]), "attention_mask": ONES},
    "packed": {"position_ids": RESTARTING, "use_cache": False},
    "packed, not from 0": {"position_ids": torch.tensor([[2, 3, 4, 2, 3, 7, 8, 9]]), "use_cache": False},
    "4D mask": {"attention_mask": CAUSAL},
    "4D blocks": {"attention_mask": TWO_BLOCKS, "use_cache": False},
    "4D added": {"attention_mask": torch.where(TWO_BLOCKS, 0, -torch.inf), "use_cache": False},
    "labels": {"labels": IDS.masked_fill(PADDED == 0, -100), "num_items_in_batch": torch.tensor(20)},
    "shifted labels": {"labels": IDS, "shift_labels": IDS.flip(1)},
    "last logit": {"logits_to_keep": 1, "use_cache": True},
    "listed logits": {"logits_to_keep": torch.tensor([1, 6, 2]), "use_cache": True},
    "one listed logit": {"logits_to_keep": torch.tensor([1]), "use_cache": True},
    "each row's logits": {"logits_to_keep": torch.tensor([[1, 6], [0, 3]])},
    "marked logits": {"logits_to_keep": PADDED.bool()},
    "some hidden states": {"output_hidden_states": [0, -1]},
    "one hidden state": {"output_hidden_states": 1},
    "before the norm": {"output_hidden_states": True, "tie_last_hidden_states": False},
}
NEWER_CALLS = ("each row's logits", "marked logits", "some hidden states", "one hidden state", "before the norm")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


built_once = functools.cache(small_model)


def new_model(*overrides):
    return copy.deepcopy(built_once(*overrides))


@pytest.fixture
def twins():
    """Our model as a LLaMA, and transformers' with the same weights."""
    ours = new_model("model=llama_tiny", "model.tie_word_embeddings=false")
    llama = LlamaForCausalLM(llama_config(ours.config.architecture)).eval()
    llama.load_state_dict(to_llama_weights(ours.state_dict(), ours.config.architecture))
    llama.generation_config = ours.generation_config
    return ours, llama


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(tuple(ours.values()), tuple(theirs.values()))
    elif isinstance(theirs, tuple):
        assert isinstance(ours, tuple)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, torch.Tensor):
        assert error(ours.nan_to_num(neginf=0), theirs.nan_to_num(neginf=0)) < 1e-5
    elif theirs is None:
        assert ours is None
    else:
        assert ours.get_seq_length() == theirs.get_seq_length()


@pytest.mark.parametrize("call", CALLS)
def test_a_call_gives_what_llama_gives(twins, call):
    if call in NEWER_CALLS and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("this transformers' LLaMA does not take the call")
    ours, llama = twins
    assert_same(ours(IDS, **CALLS[call]), llama(IDS, **CALLS[call]))
    assert_same(ours.base_model(IDS, **CALLS[call]), llama.base_model(IDS, **CALLS[call]))


def test_llamas_arguments_are_named_because_trainers_drop_the_other_columns(twins):
    for ours, llama in (twins, [model.base_model for model in twins]):
        assert set(inspect.signature(llama.forward).parameters) <= set(inspect.signature(ours.forward).parameters)
        assert_same(ours(IDS, ONES, COLUMNS), llama(IDS, ONES, COLUMNS))
        embeds = llama.get_input_embeddings()(IDS)
        assert_same(ours(inputs_embeds=embeds), llama(inputs_embeds=embeds))


@pytest.mark.parametrize("setting", [{"output_hidden_states": True}, {"use_cache": False}])
def test_the_config_gives_the_defaults(twins, setting):
    ours, llama = twins
    for model in twins:
        model.config.update(setting)
    assert_same(ours(IDS), llama(IDS))
    assert_same(ours(IDS, output_hidden_states=False), llama(IDS, output_hidden_states=False))
    assert_same(ours.base_model(IDS), llama.base_model(IDS))


def test_the_config_can_ask_for_tuples():
    model = new_model()
    expected = model(IDS).logits
    model.config.return_dict = False
    assert isinstance(model(IDS), tuple) and isinstance(model.base_model(IDS), tuple)
    assert torch.equal(model(IDS)[0], expected)


@pytest.mark.parametrize("positions", [PADDED.cumsum(1) - 1, COLUMNS + 40], ids=["of tokens", "of columns"])
@pytest.mark.parametrize("pairs", [False, True], ids=["2D", "4D"])
def test_a_padded_batch_goes_on_from_the_cache_that_a_plain_call_returns(twins, positions, pairs):
    mask = CAUSAL & PADDED.bool()[:, None, None] if pairs else PADDED
    outputs = []
    for model in twins:
        first = model(IDS[:, :6], mask[..., :6, :6] if pairs else mask[:, :6], position_ids=positions[:, :6])
        rest = {"attention_mask": mask[..., 6:, :] if pairs else mask, "position_ids": positions[:, 6:]}
        outputs.append(model(IDS[:, 6:], **rest, **{CACHE: first[CACHE]}))
    assert_same(*outputs)


@pytest.mark.parametrize(
    "options",
    [
        {"output_hidden_states": True, "output_scores": True},
        {"attention_mask": PADDED, "num_beams": 2, "num_return_sequences": 2},
        {"attention_mask": PADDED, "position_ids": (PADDED.cumsum(1) - 1).clamp(min=0), "num_beams": 2},
        {"position_ids": COLUMNS.expand(2, 8) + 7},
        {"do_sample": True, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"guidance_scale": 1.5, "negative_prompt_ids": IDS.flip(1)},
        {"no_repeat_ngram_size": 1, "bad_words_ids": [[5]], "use_cache": False},
        {"prefill_chunk_size": 3},
        {"cache_implementation": "static"},
    ],
    ids=lambda options: " ".join(options),
)
def test_generate_gives_what_llama_gives(twins, options):
    outputs = []
    for model in twins:
        torch.manual_seed(1)
        output = model.generate(IDS, max_new_tokens=4, return_dict_in_generate=True, output_logits=True, **options)
        outputs.append({name: value for name, value in output.items() if name != CACHE})
    assert_same(*outputs)


@pytest.mark.parametrize(
    "name", ["eager", "sdpa", "flex_attention", "flash_attention_2", "kernels-community/flash-attn2"]
)
def test_any_attn_implementation_loads_and_changes_nothing(tmp_path, name):
    model = new_model()
    model.save_pretrained(tmp_path)
    loaded = TnlForCausalLM.from_pretrained(tmp_path, attn_implementation=name)
    assert loaded.config._attn_implementation == name
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert torch.equal(loaded.generate(IDS, max_new_tokens=2), model.generate(IDS, max_new_tokens=2))
    loaded.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="cannot replace"):
        TnlForCausalLM.from_pretrained(tmp_path, attn_implementation="my_attention")


@MIXERS
@pytest.mark.parametrize("options", [{}, {"attention_mask": ONES}, {"attention_mask": ONES, "use_cache": True}])
def test_positions_that_restart_separate_documents(overrides, options):
    model = new_model(*overrides)
    alone = torch.cat([model(half).logits for half in IDS.chunk(2, 1)], 1)
    assert error(model(IDS, position_ids=RESTARTING, **options).logits, alone) < 1e-5


@MIXERS
def test_packed_rows_may_be_padded_and_go_on_with_their_last_documents(overrides):
    model, ids, following = new_model(*overrides), torch.randint(384, (3, 8)), torch.randint(384, (3, 1))
    mask = torch.tensor([[0, 1, 1, 1, 1, 1, 0, 0], [0] * 8, [1] * 8])
    positions = torch.tensor([[0, 0, 1, 0, 1, 2, 0, 0], [0] * 8, [0, 0, 1, 2, 3, 4, 0, 1]])
    output = model(ids, mask, position_ids=positions, use_cache=True)
    documents = ids[mask.bool()].split([2, 3, 1, 5, 2])
    assert error(output.logits[mask.bool()], torch.cat([model(x[None]).logits[0] for x in documents])) < 1e-5
    continued = model(following, position_ids=torch.tensor([[3], [0], [2]]), cache=output[CACHE]).logits
    for row, last in enumerate([documents[1], ids[1, :0], documents[4]]):
        assert error(continued[row, 0], model(torch.cat([last, following[row]])[None]).logits[0, -1]) < 1e-5


@pytest.mark.parametrize("boundaries", ["return_position_ids", "return_flash_attn_kwargs", "return_seq_idx"])
def test_each_form_of_a_flattened_batch_separates_documents(boundaries):
    model, documents = new_model(), IDS[0].split([3, 1, 4])
    collator = DataCollatorWithFlattening(**{"return_position_ids": False, boundaries: True})
    batch = collator([{"input_ids": document.tolist()} for document in documents])
    assert error(model(**batch).logits, torch.cat([model(x[None]).logits for x in documents], 1)) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True}, "no attention weights"),
        ({"is_causal": False}, "only runs forwards"),
        ({"attention_mask": CAUSAL.triu(-2)}, "all of its document"),
        ({"attention_mask": torch.ones_like(CAUSAL)}, "all of its document"),
        ({"attention_mask": torch.where(CAUSAL, -0.1 * COLUMNS, -torch.inf)}, "all of its document"),
        ({"attention_mask": ONES, "position_ids": 2 * COLUMNS}, "jump ahead"),
        ({"position_ids": COLUMNS[:, :5]}, "position_ids must be"),
    ],
)
def test_what_a_state_cannot_give_is_refused(options, message):
    model = new_model()
    for call in (model, model.base_model):
        with pytest.raises(ValueError, match=message):
            call(IDS, use_cache=True, logits_to_keep=1, **options)


@pytest.mark.parametrize("positions", [COLUMNS, COLUMNS + 9, RESTARTING + 8])
def test_positions_that_do_not_go_on_from_the_cache_are_refused_and_leave_it_as_it_was(positions):
    model = new_model()
    cache = model(IDS, use_cache=True)[CACHE]
    with pytest.raises(ValueError, match=r"from (the|a) cache"):
        model(IDS, position_ids=positions, cache=cache)
    assert cache.get_seq_length() == 8


class NoReading(TorchDispatchMode):
    """Fails on each op that would make the host wait for a GPU, outside our own kernels."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags) or (
            op is torch.ops.aten.index.Tensor and all(index is None or index.dtype != torch.bool for index in args[1])
        ), op
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("training", [True, False])
def test_the_trainers_calls_read_no_tensor_on_the_host_and_make_no_cache(training, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # as on a GPU, where alone the host would wait
    model, cu_seqlens = new_model().train(training), torch.tensor([0, 3, 8, 16])
    layout = Layout.of_documents(cu_seqlens, total=16, longest=8, offsets=None)
    for options in ({}, {"cu_seqlens": cu_seqlens}, {"layout": layout}):
        with NoReading():
            assert list(model(IDS, targets=IDS, **options)) == ["loss"]
    with pytest.raises(AssertionError), NoReading():
        model(IDS, position_ids=RESTARTING)
