"""A user's mixer, in a package outside the repository."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from helpers import small_model
from ranks import run_ranks
from runs import column, same_weights, train
from torch import nn
from transformers import pipeline

from tnl.configs.load import compose
from tnl.model.configuration import TnlConfig
from tnl.model.convert.standalone import standalone_files
from tnl.model.mixer import Mixer, OptimizerRole
from tnl.model.modeling import TnlForCausalLM
from tnl.scripts import export, generate
from tnl.testing.mixers import MixerTests
from tnl.training.zero.groups import Groups

MIXER = Path(__file__).with_name("short_conv_mixer.py").read_text()
SETTINGS = ["model.mixers=[my_package.ShortConv]", "optimizer=muon", "train.segment_len=12"]


@pytest.fixture(scope="module", autouse=True)
def outside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    (folder / "my_package").mkdir()
    (folder / "my_package" / "__init__.py").write_text(MIXER)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)  # which the ranks inherit
        yield folder
    sys.modules.pop("my_package", None)


class TestAPlainMixer(MixerTests):
    overrides = ["model.mixers=[my_package.ShortConv]"]


def generate_without_the_packages(folder):
    ours = [name for name in sys.modules if name.partition(".")[0] == "tnl"]
    sys.modules.update(dict.fromkeys([*ours, "my_package"]))  # Importing any of them now fails.
    generator = pipeline("text-generation", str(folder), trust_remote_code=True, device="cpu")
    return generator("state ", max_new_tokens=9, do_sample=False)[0]["generated_text"]


def test_it_trains_resumes_generates_and_exports(text, tmp_path, capsys):
    whole, parts, out = tmp_path / "whole", tmp_path / "parts", tmp_path / "export"
    [(expected, summary)] = run_ranks(1, train, text, whole, *SETTINGS)
    assert "Kernels:  ShortConv" in summary
    assert column(whole, "val_loss")[-1] < column(whole, "loss")[0] - 1
    run_ranks(1, train, text, parts, *SETTINGS, "run.stop_at_step=4")
    [(resumed, _)] = run_ranks(1, train, text, parts, *SETTINGS)
    assert same_weights(resumed, expected)

    export.main([f"run={parts}", f"out={out}"])
    assert not list(out.glob("model_mixers_*")), "an export carries only the mixers that it uses"
    capsys.readouterr()
    generate.main([f"model={out}", "prompt=state ", "temperature=0", "max_new_tokens=9", "device=cpu"])
    [elsewhere] = run_ranks(1, generate_without_the_packages, out)
    assert elsewhere + "\n" == capsys.readouterr().out


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.empty(4, 4))
        self.register_buffer("table", torch.empty(3), persistent=False)


class Declaring(Mixer):
    """It has no parameter of its own, but only its parts'."""

    def __init__(self, architecture, layer):
        super().__init__()
        self.part = Gated()
        self.norm = nn.LayerNorm(4)
        self.conv = nn.Conv1d(4, 4, 2)
        self.router = nn.Linear(4, 4)
        self.out = nn.Linear(4, 4)

    def initial_values(self):
        return {"part.rate": torch.full((4, 4), 7.0), "part.table": torch.arange(3.0)}

    def optimizer_roles(self):
        return {"part.rate": OptimizerRole.UNDECAYED, "router.weight": OptimizerRole.DECAYED}


@pytest.fixture
def declaring(monkeypatch):
    monkeypatch.setattr(importlib.import_module("my_package"), "Declaring", Declaring, raising=False)
    return TnlForCausalLM(TnlConfig(mixers=["my_package.Declaring"], num_hidden_layers=1, vocab_size=8))


def test_parameters_start_as_declared_or_as_constructed_and_loading_keeps_trained_ones(declaring, tmp_path):
    mixer = declaring.model.layers[0].mixer
    assert mixer.part.rate.unique().tolist() == [7]
    assert mixer.norm.weight.unique().tolist() == [1]
    assert mixer.conv.weight.all()
    mixer.part.rate.data.fill_(2)
    declaring.save_pretrained(tmp_path)
    loaded = TnlForCausalLM.from_pretrained(tmp_path).model.layers[0].mixer
    assert loaded.part.rate.unique().tolist() == [2]
    assert loaded.part.table.tolist() == [0, 1, 2]


def test_muon_and_weight_decay_follow_the_roles(declaring):
    groups = Groups(declaring, compose(["optimizer=muon"]).optimizer).optimizer.param_groups
    settings = {x: (group["is_matrices"], group["weight_decay"] > 0) for group in groups for x in group["params"]}
    weights = {name: x for name, x in declaring.model.layers[0].mixer.named_parameters() if "bias" not in name}
    assert {name: settings[x] for name, x in weights.items()} == {
        "part.rate": (False, False),
        "norm.weight": (False, False),
        "conv.weight": (False, True),
        "router.weight": (False, True),
        "out.weight": (True, True),
    }


def test_it_is_refused_what_it_has_not_declared(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="ShortConv does not exchange states"):
        small_model("model.mixers=[my_package.ShortConv]", "parallel.sequence=2")


def test_an_export_carries_the_files_of_the_package_that_the_mixer_imports(outside):
    for name, source in {
        "__init__": "from .mixer import Mine",
        "mixer": "import yaml\nfrom tnl.model.mixer import Mixer\n"
        "from larger.parts import SIZE\nclass Mine(Mixer): ...",
        "parts": "SIZE = 1",
        "unused": "",
    }.items():
        (outside / "larger").mkdir(exist_ok=True)
        (outside / "larger" / f"{name}.py").write_text(source)
    importlib.invalidate_caches()
    files = standalone_files(mixers=["larger.Mine"])
    assert {name for name in files if name.startswith("user_")} == {"user_larger_mixer.py", "user_larger_parts.py"}
    assert "try:\n    import yaml\n" in files["user_larger_mixer.py"]
    assert "from .user_larger_parts import SIZE" in files["user_larger_mixer.py"]
