"""Models of KDA and latent attention equal transformers' Kimi Linear and Ling 3.0, whichever side has the weights."""

import json
from dataclasses import asdict, replace

import pytest
import torch
import transformers
from exports import PROBE, train_each
from helpers import error, slow, small_model
from ranks import run_ranks
from runs import column, same_weights
from safetensors.torch import load_file, save_file

from tnl.artifacts.export.weights import FolderWeights, folder_architecture
from tnl.common.errors import ConfigError
from tnl.configs.load import compose
from tnl.data.tokenizer import load_tokenizer
from tnl.model.configuration import TnlConfig
from tnl.model.convert.native import native_architecture, of_architecture
from tnl.model.convert.their_kernels import without_gpu_kernels
from tnl.model.modeling import TnlForCausalLM
from tnl.scripts.export import main
from tnl.training.huggingface.conversion import as_exported
from tnl.training.huggingface.pretrained import load_pretrained

pytestmark = pytest.mark.skipif(
    "bailing_hybrid" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers"
)
IDS = torch.randint(384, (2, 70), generator=torch.Generator().manual_seed(0))
# No size follows from another, and the heads do not divide the width.
SHAPE = {
    "vocab_size": 384, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": None,
    "bos_token_id": None, "eos_token_id": None, "num_attention_heads": 3, "num_key_value_heads": 3,
    "kv_lora_rank": 20, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"],
    "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1,
}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
THEIRS = {
    "kimi": ("kimi_linear", {"linear_head_dim": 12, "linear_num_heads": 2, "q_lora_rank": 14}),
    "ling": ("bailing_hybrid", {"head_dim": 12, "kda_lower_bound": -3.0, "v_head_dim": 6}),
    "unbounded ling": ("bailing_hybrid", {"head_dim": 12, "kda_safe_gate": False, "rope_parameters": YARN}),
}
KIMI = (
    "model.kda_floor=null model.kda_rank=16 model.state_key_size=16 model.state_value_size=16 "
    "model.softmax_gate=false model.rotary_fraction=0"
)
HYBRID = "model=kda_hybrid_tiny model.mixers=[kda,mla]"
EXPERTS = "model.experts=4 model.expert_size=32 model.routed_scale=2"
RUNS = {
    "ling": HYBRID,
    "ling with experts": f"{HYBRID} {EXPERTS}",
    "ling without latent attention": f"model=kda_tiny {EXPERTS}",
    "kimi": f"{HYBRID} {KIMI}",
    "kimi with experts": f"{HYBRID} {KIMI} {EXPERTS}",
}


def their_config(name, **changes):
    model_type, options = THEIRS[name]
    return transformers.AutoConfig.for_model(model_type, **SHAPE | options | changes)


def logits_of(theirs, ids):
    with without_gpu_kernels(type(theirs)):
        return theirs(ids).logits


@pytest.mark.parametrize("name", ["kimi", "ling", slow("unbounded ling")])
def test_their_model_gives_its_logits_as_ours_and_returns_to_them(tmp_path, name):
    theirs = transformers.AutoModelForCausalLM.from_config(their_config(name)).eval()
    for key, x in theirs.state_dict().items():
        x.copy_((0.2 * torch.randn_like(x)) + ("norm" in key) - 2 * key.endswith("dt_bias"))
    theirs.save_pretrained(tmp_path)
    if name == "ling":  # A release also has a layer for multi-token prediction.
        file = tmp_path / "model.safetensors"
        save_file(load_file(file) | {"model.layers.2.eh_proj.weight": torch.ones(2)}, file)
    weights = FolderWeights(tmp_path)
    ours = TnlForCausalLM(TnlConfig(**asdict(weights.architecture))).eval()
    ours.load_state_dict(dict(weights))
    assert error(ours(IDS).logits, logits_of(theirs, IDS)) < 1e-5

    as_exported(ours, load_tokenizer("bytes"), max_length=128, native=True).save_pretrained(tmp_path / "back", "1GB")
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert same_weights(back.state_dict(), theirs.state_dict())
    assert error(logits_of(back, IDS), logits_of(theirs, IDS)) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_trained_export_gives_our_logits_and_tokens_and_a_run_gets_its_weights_back(text, tmp_path, name):
    run, out = tmp_path / "run", tmp_path / "export"
    [[(logits, weights)]] = run_ranks(1, train_each, text, {run: [*RUNS[name].split(), "optimizer=muon"]})
    assert column(run, "loss")[-1] < column(run, "loss")[0] - 1
    main([f"run={run}", f"out={out}", "format=native"])
    assert not list(out.glob("*.py"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=False)
    assert type(theirs).__name__ == ("KimiLinearForCausalLM" if "kimi" in name else "BailingHybridForCausalLM")
    assert (logits_of(theirs, PROBE) - logits).abs().max() < 1e-4
    with without_gpu_kernels(type(theirs)):
        tokens = theirs.generate(PROBE[:1, :9], max_new_tokens=8, eos_token_id=None)
    ours = load_pretrained(str(out), device="cpu").model
    assert torch.equal(ours.generate(PROBE[:1, :9], max_new_tokens=8, eos_token_id=None), tokens)

    frozen = [f"run.init_from={out}", "optimizer.lr=0", "train.steps=1"]
    [[(_, returned)]] = run_ranks(1, train_each, text, {tmp_path / "tuned": frozen})
    assert same_weights(returned, weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})


def test_the_files_have_the_names_of_the_releases_and_claim_an_engines_class_only_if_it_computes_them(tmp_path):
    def saved(overrides):
        model = small_model(*overrides.split(), "model.tie_word_embeddings=false")
        as_exported(model, load_tokenizer("bytes"), max_length=128, native=True).save_pretrained(tmp_path, "1GB")
        return json.loads((tmp_path / "config.json").read_text()), load_file(tmp_path / "model.safetensors")

    config, tensors = saved("model=kda_tiny")
    assert (config["architectures"], config["layer_group_size"]) == (["BailingMoeV3ForCausalLM"], 3)
    assert {"model.layers.1.attention.o_proj.weight", "model.layers.2.attention.dense.weight"} < tensors.keys()
    assert folder_architecture(tmp_path).mixers == ["kda"]
    config, _ = saved(f"{HYBRID} model.num_hidden_layers=3")
    assert config["architectures"] == ["BailingHybridForCausalLM"]
    config, tensors = saved(f"{HYBRID} {KIMI}")
    assert config["linear_attn_config"]["full_attn_layers"] == [2]
    assert "model.layers.0.mlp.gate_proj.weight" in tensors


@pytest.mark.parametrize("preset", ["kda_0.4b", "kda_hybrid_3b", "kda_hybrid_7b", "kda_hybrid_15b"])
def test_a_preset_is_native_but_for_its_tied_head_and_comes_back_from_its_config(preset):
    architecture = replace(compose([f"model={preset}"]).model, vocab_size=384)
    native, foreign = native_architecture(architecture, max_length=4096), of_architecture(architecture)
    assert asdict(native) == asdict(architecture) | {"tie_word_embeddings": False}
    config = foreign.config(native).to_dict()
    assert config["architectures"] == ["BailingMoeV3ForCausalLM"]
    assert asdict(foreign.architecture(config)) == asdict(native)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "model.kda_rank=8",
            "Kimi Linear: model.kda_floor must be null; model.kda_rank must be 32; model.softmax_gate",
        ),
        ("model.state_heads=2 model.rotary_fraction=0", "Ling 3.0: model.state_heads must be 4; .*fraction must be 1"),
        ("model.experts=4 model.router=softmax", "model.router must be sigmoid; model.shared_gate must be false"),
    ],
)
def test_all_that_stands_in_the_way_is_named(overrides, message):
    with pytest.raises(ConfigError, match=message):
        native_architecture(compose(f"{HYBRID} {overrides}".split()).model, max_length=256)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_group": 2}, "among all experts, and this one among 1 of 2 groups"),
        ({"expert_swiglu_limit_list": [0, 7]}, "does not clip SwiGLU"),
        ({"mlp_layer_types": ["sparse", "dense"]}, "has its dense layers first"),
        ({"n_shared_experts": 0}, "this one has n_shared_experts=0"),
        ({"short_conv_kernel_size": 3}, "linear_conv_kernel_dim=4, and this one has 3"),
    ],
)
def test_a_model_that_we_cannot_compute_is_refused(tmp_path, changes, message):
    their_config("ling", **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        folder_architecture(tmp_path)
