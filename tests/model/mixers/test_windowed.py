"""The options of a softmax layer and the short convolution compute what they say."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import error, gradients, slow, small_model, worst_error
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tnl.configs.catalogue import sizes
from tnl.configs.load import compose
from tnl.model.convert.llama import is_llama
from tnl.model.decoding.cache import TnlCache
from tnl.model.layout import Layout
from tnl.training.planning.memory import meta_model

WINDOWED = ["model=windowed_tiny", "model.mixers=[linear,softmax]"]


@pytest.mark.parametrize("window", [9, None])
def test_a_layer_is_that_of_qwen3_5(window):
    options = ["model.num_attention_heads=4", "model.rotary_fraction=0.25", f"model.window={window or 'null'}"]
    ours = small_model(*WINDOWED, *options).model.layers[1].mixer
    config = qwen.Qwen3_5TextConfig(
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        rope_parameters={"rope_theta": 10000.0, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]},
        attn_implementation="eager",
    )
    q, k, v = ours.qkv.weight.split([64, 32, 32])
    theirs = qwen.Qwen3_5Attention(config, layer_idx=0)
    weights = {
        "q_proj": torch.cat([q.view(4, 16, 64), ours.gate.weight.view(4, 16, 64)], 1).view(128, 64),
        "k_proj": k,
        "v_proj": v,
        "o_proj": ours.out.weight,
        "q_norm": ours.gain_offset[0],
        "k_norm": ours.gain_offset[1],
    }
    theirs.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})

    x, positions = torch.randn(2, 30, 64), torch.arange(30)
    distance = positions[:, None] - positions
    mask = torch.where((distance >= 0) & (distance < (window or 30)), 0, -torch.inf)
    waves = qwen.Qwen3_5TextRotaryEmbedding(config)(x, positions.expand(3, 2, 30))
    expected, _ = theirs(x, position_embeddings=waves, attention_mask=mask[None, None])
    actual, _ = ours(x.flatten(0, 1), ours.prepare(Layout.of_rows(2, 30, None, x.device)), None, False)
    assert error(actual, expected.flatten(0, 1)) < 1e-5


@pytest.mark.parametrize("norm", ["simple", "rms"])
def test_each_sublayer_reads_its_normed_input_plus_a_convolution_of_that(norm):
    model = small_model("model.short_conv=3", f"model.norm={norm}").double()
    block = model.model.layers[1]
    layout = Layout.of_rows(2, 20, None, torch.device("cpu"))

    def convolved(n, taps):
        rows = F.pad(n.view(2, 20, 64).mT, (2, 0))
        return n + F.conv1d(rows, taps.flip(0).T[:, None], groups=64).mT.flatten(0, 1)

    x = torch.randn(40, 64, dtype=torch.float64)
    middle = x + block.mixer(convolved(block.mixer_norm(x), block.mixer_conv.taps), layout, None, False)[0]
    expected = middle + block.mlp(convolved(block.mlp_norm(middle), block.mlp_conv.taps), layout)[0]
    actual, *_ = block(x, layout, None, False)
    assert error(actual, expected) < 1e-12
    assert worst_error(*(gradients(block, y.square().sum()) for y in (actual, expected))) < 1e-12


@torch.no_grad()
def test_decoding_keeps_one_size_and_leaves_a_snapshot_as_it_was():
    model, ids = small_model(*WINDOWED, "model.window=8"), torch.randint(384, (2, 40))
    cache = TnlCache()
    model(ids[:, :3], past_key_values=cache)
    snapshot, size = copy.copy(cache), cache.nbytes
    for token in ids[:, 3:].split(1, 1):
        model(token, past_key_values=cache)
    assert cache.nbytes == size
    assert error(model(ids[:, 3:], past_key_values=snapshot).logits, model(ids).logits[:, 3:]) < 1e-5


@torch.no_grad()
def test_rows_that_get_few_or_no_tokens_in_a_call_keep_their_past():
    model, ids = small_model(*WINDOWED, "model.window=8"), torch.randint(384, (3, 20))
    mask = torch.ones(3, 20, dtype=torch.long)
    mask[0, 10:14] = mask[1, 11:14] = 0
    cache = TnlCache()
    for columns in (slice(0, 10), slice(10, 14), slice(14, 20)):
        last = model(ids[:, columns], attention_mask=mask[:, columns], past_key_values=cache).logits
    for row in range(3):
        assert error(last[row], model(ids[row, mask[row].bool()][None]).logits[0, -6:]) < 1e-5


@torch.no_grad()
def test_grouped_queries_without_a_window_give_the_same_logits_packed_and_from_a_cache():
    model, ids = small_model(*WINDOWED, "model.window=null", "model.num_attention_heads=4"), torch.randint(384, (2, 20))
    expected, cache = model(ids).logits, TnlCache()
    assert error(model(ids, cu_seqlens=torch.tensor([0, 20, 40])).logits, expected) < 1e-5
    pieces = [model(piece, past_key_values=cache).logits for piece in ids.split([9, 1, 10], 1)]
    assert error(torch.cat(pieces, 1), expected) < 1e-5


def test_beams_agree_with_and_without_the_cache():
    model, ids = small_model(*WINDOWED, "model.window=8"), torch.randint(384, (2, 6))
    found = [model.generate(ids, max_new_tokens=8, num_beams=3, use_cache=cached) for cached in (True, False)]
    assert torch.equal(*found)


def test_the_flops_are_those_of_the_keys_that_a_document_sees():
    mixer = small_model(*WINDOWED, "model.window=100").model.layers[1].mixer
    for length in (50, 100, 300, 100_000):
        keys = (torch.arange(length).double() + 0.5).clamp(max=100).mean()
        assert mixer.flops_per_token(context=length / 2) == pytest.approx(4 * 64 * keys)


UNMATCHED = ("20m", "7b", "15b")  # At 20m, no feed-forward width that FP8 takes comes within 1% of the blocks.


@pytest.mark.parametrize(
    "size", [slow(x) if x in ("125m", "200m", "1b", "3b") else x for x in sizes() if x not in UNMATCHED]
)
def test_the_family_has_about_as_many_parameters_as_tnl(size):
    ours, paper = (compose([f"model={name}_{size}", "model.vocab_size=384"]).model for name in ("windowed", "tnl"))
    assert meta_model(ours).num_parameters() == pytest.approx(meta_model(paper).num_parameters(), rel=0.01)


@pytest.mark.parametrize(
    "option", ["short_conv=4", "window=9", "qk_norm=true", "softmax_gate=true", "rotary_fraction=0.5"]
)
def test_a_llama_with_such_an_option_is_not_exported_as_a_plain_one(option):
    assert not is_llama(compose(["model=llama_tiny", f"model.{option}"]).model)
