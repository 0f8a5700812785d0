"""Models with experts as transformers' Qwen3.5-MoE, in both directions."""

import pytest
import torch
import transformers
from exports import PROBE, train_each
from helpers import error, small_model
from ranks import run_ranks
from runs import column, same_weights, train
from safetensors.torch import load_file, save_file

from tnl.artifacts.export.weights import FolderWeights
from tnl.common.errors import ConfigError
from tnl.model.configuration import TnlConfig
from tnl.model.convert.native import native_architecture
from tnl.model.convert.their_kernels import without_gpu_kernels
from tnl.model.modeling import TnlForCausalLM
from tnl.scripts.export import main
from tnl.training.huggingface.conversion import as_foreign
from tnl.training.huggingface.pretrained import load_pretrained

EXPERTS = ["model=delta_hybrid_tiny", "model.experts=4", "model.mixers=[delta,softmax]"]
IDS = torch.randint(384, (2, 40), generator=torch.Generator().manual_seed(0))
THEIRS = {
    "vocab_size": 384, "hidden_size": 32, "num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 16,
    "num_attention_heads": 2, "num_key_value_heads": 1, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 5, "num_experts_per_tok": 3,
    "moe_intermediate_size": 12, "shared_expert_intermediate_size": 24, "initializer_range": 0.2,
}  # fmt: skip


@pytest.fixture(autouse=True)
def on_a_cpu():
    with without_gpu_kernels(transformers.Qwen3_5MoeForCausalLM):
        yield


@pytest.mark.parametrize("mixers", ["[delta,softmax]", "[delta]"])
def test_ours_gives_its_logits_as_theirs_and_comes_back(tmp_path, mixers):
    ours = small_model(*EXPERTS, f"model.mixers={mixers}")
    theirs = as_foreign(ours)
    assert type(theirs) is transformers.Qwen3_5MoeForCausalLM
    assert (theirs(IDS, use_cache=False).logits - ours(IDS).logits).abs().max() < 1e-4
    as_foreign(ours.bfloat16()).save_pretrained(tmp_path)
    back = FolderWeights(tmp_path, torch.bfloat16)
    assert same_weights(back, ours.state_dict())
    assert back["model.layers.0.mlp.balancing_bias"].dtype == torch.float32
    assert back.architecture.balance_loss == ours.config.balance_loss
    assert back.architecture.expert_settings == ours.config.architecture.expert_settings


@pytest.mark.parametrize("stacked", [False, True], ids=["as transformers saves it", "as it is released"])
def test_a_multimodal_one_gives_its_language_models_logits_as_ours(tmp_path, stacked):
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8, "out_hidden_size": 32}
    config = transformers.Qwen3_5MoeConfig(text_config=THEIRS, vision_config=vision)
    theirs = transformers.Qwen3_5MoeForConditionalGeneration(config).eval()
    theirs.save_pretrained(tmp_path)
    if stacked:
        save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors")) == stacked
    weights = FolderWeights(tmp_path)
    ours = TnlForCausalLM(TnlConfig(**vars(weights.architecture))).eval()
    ours.load_state_dict(dict(weights))
    assert error(ours(IDS).logits, theirs(IDS, use_cache=False).logits) < 1e-5


def test_all_that_stands_in_the_way_is_named():
    architecture = small_model(*EXPERTS, "model.router=sigmoid").config.architecture
    with pytest.raises(ConfigError, match=r"Qwen3\.5-MoE: model\.router must be softmax; .*shared_gate.*balance_rate"):
        native_architecture(architecture, 64)
    biased = small_model(*EXPERTS)
    biased.model.layers[1].mlp.balancing_bias[0] = 0.1
    with pytest.raises(ConfigError, match="has no balancing bias"):
        as_foreign(biased)


@pytest.mark.slow
def test_a_run_exports_in_both_formats_and_trains_on_from_each(text, tmp_path):
    [[(logits, _)]] = run_ranks(1, train_each, text, {tmp_path / "run": [*EXPERTS, "optimizer=muon"]})
    for name, words in {"native": ["format=native"], "own": []}.items():
        main([f"run={tmp_path / 'run'}", f"out={tmp_path / name}", *words])
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, trust_remote_code=name == "own")
        assert type(loaded).__name__ == ("TnlForCausalLM" if name == "own" else "Qwen3_5MoeForCausalLM")
        assert (loaded(PROBE).logits - logits).abs().max() < 1e-4
        assert (load_pretrained(str(tmp_path / name), device="cpu").model(PROBE).logits - logits).abs().max() < 1e-4
        for trusting in (False, True):
            tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / name, trust_remote_code=trusting)
            assert tokenizer("e\u0301 12").input_ids == list("e\u0301 12".encode())  # Qwen's would compose the accent.
        assert " are active" in (tmp_path / name / "README.md").read_text()
        run_ranks(1, train, text, tmp_path / f"from-{name}", f"run.init_from={tmp_path / name}", "train.steps=2")
    first_losses = [column(tmp_path / folder, "loss")[0] for folder in ("from-native", "from-own", "run")]
    assert first_losses[0] == pytest.approx(first_losses[1], rel=1e-5)
    assert first_losses[0] < first_losses[2] - 1
