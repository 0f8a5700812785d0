"""`tnl export format=native` for trained models, and `run.init_from` back."""

import functools
import json

import pytest
import torch
from exports import PROBE, train_each
from ranks import run_ranks
from runs import column, same_weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.qwen3_5 import modeling_qwen3_5

from tnl.artifacts.export.weights import folder_architecture
from tnl.scripts.export import main
from tnl.training.huggingface.pretrained import load_pretrained

RUNS = {
    "Qwen3_5ForCausalLM": ["model=delta_hybrid_tiny", "model.num_hidden_layers=4", "optimizer=muon"],
    "GraniteMoeHybridForCausalLM": ["model=mamba2_tiny", "optimizer=muon"],
}
EACH = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    """The folder of the runs and their exports, and each trainer's last logits and weights."""
    root = tmp_path_factory.mktemp("native")
    [results] = run_ranks(1, train_each, text, {root / f"{name}-run": overrides for name, overrides in RUNS.items()})
    for name in RUNS:
        main([f"run={root}/{name}-run", f"out={root / name}", "format=native"])
    return root, dict(zip(RUNS, results))


@EACH
@pytest.mark.usefixtures("foreign_models_on_a_cpu")
def test_it_loads_without_our_code_and_gives_the_trainers_logits_and_tokens(trained, name):
    root, results = trained
    losses = column(root / f"{name}-run", "loss")
    assert losses[-1] < losses[0] - 1
    model = AutoModelForCausalLM.from_pretrained(root / name, trust_remote_code=False)
    assert type(model).__name__ == name
    assert not list((root / name).glob("*.py"))
    assert "trust_remote_code" not in (root / name / "README.md").read_text()
    assert (model(PROBE).logits - results[name][0]).abs().max() < 1e-4

    prompt = AutoTokenizer.from_pretrained(root / name)("state é", return_tensors="pt")
    assert prompt.input_ids[0].tolist() == list("state é".encode())
    tokens = model.generate(**prompt, max_new_tokens=8)
    for source in (f"{name}-run", name):
        ours = load_pretrained(str(root / source), device="cpu").model
        assert type(ours).__name__ == "TnlForCausalLM"
        assert torch.equal(ours.generate(**prompt, max_new_tokens=8), tokens)


def test_it_is_checked_on_a_cpu_although_transformers_found_a_gpu_kernel(trained, tmp_path, monkeypatch):
    @functools.wraps(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    def only_for_gpus(*_, **__):
        raise ValueError("Pointer argument cannot be accessed from Triton")

    only_for_gpus.__module__ = modeling_qwen3_5.__name__
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", only_for_gpus)
    main([f"run={trained[0]}/Qwen3_5ForCausalLM-run", f"out={tmp_path}/export", "format=native"])
    assert (tmp_path / "export/model.safetensors").exists()
    assert modeling_qwen3_5.torch_chunk_gated_delta_rule is only_for_gpus


def test_the_config_has_what_serving_engines_read(trained):
    config = json.loads((trained[0] / "Qwen3_5ForCausalLM" / "config.json").read_text())
    assert config["full_attention_interval"] == 4
    assert 2 * sum(config["rope_parameters"]["mrope_section"]) == config["head_dim"] // 4
    weights = load_file(trained[0] / "Qwen3_5ForCausalLM" / "model.safetensors")
    head = [x for name, x in weights.items() if name.startswith("mtp.")]
    assert config["mtp_num_hidden_layers"] == 1 and len(head) == 15 and not any(x.any() for x in head)
    config = json.loads((trained[0] / "GraniteMoeHybridForCausalLM" / "config.json").read_text())
    assert config["layer_types"] == ["mamba", "mamba", "attention"]


def test_a_run_that_starts_from_it_has_the_same_weights(trained, text, tmp_path):
    root, results = trained
    frozen = ["optimizer.lr=0", "train.steps=1"]
    depths = {name: f"model.num_hidden_layers={folder_architecture(root / name).num_hidden_layers}" for name in RUNS}
    runs = {tmp_path / name: [f"run.init_from={root / name}", depths[name], *frozen] for name in RUNS}
    for name, (_, weights) in zip(RUNS, run_ranks(1, train_each, text, runs)[0]):
        assert same_weights(weights, results[name][1])
