import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import hydra
import pytest
import yaml
from helpers import slow

from tnl.common.errors import ConfigError
from tnl.configs import load
from tnl.configs.catalogue import preset_names
from tnl.configs.load import compose
from tnl.configs.unused import unused_settings

GROUPS = preset_names()


PRESETS = [(group, preset) for group in GROUPS for preset in GROUPS[group]]
OTHER_SIZES = ("_20m", "_50m", "_125m", "_200m", "_0.4b", "_1b", "_3b", "_7b")


@pytest.mark.parametrize(
    ("group", "preset"),
    [slow(*pair) if pair[0] == "model" and pair[1].endswith(OTHER_SIZES) else pair for pair in PRESETS],
)
@pytest.mark.sampled(2)
def test_every_preset_composes_and_sets_nothing_in_vain(group, preset):
    text = ["data.sources.text.path=corpus"] if preset == "long_context_125m" else []
    config = compose([f"{group}={preset}", *text, *(["data.reset_documents=false"] if group == "model" else [])])
    assert config.run.name in ([preset] if group == "model" else GROUPS["model"])
    assert unused_settings(config) == []


def swept_models(experiment):
    preset = yaml.safe_load((Path(load.__file__).parent / "experiment" / f"{experiment}.yaml").read_text())
    return [model.strip() for model in preset["hydra"]["sweeper"]["params"]["model"].split(",")]


@pytest.mark.parametrize("name", ["rivals_50m", "rivals_1b", "rivals_3b", "long_50m"])
@pytest.mark.sampled(2)
def test_every_model_that_an_experiment_sweeps_composes_with_it(name):
    models = swept_models(name)
    assert [compose([f"experiment={name}", f"model={model}"]).run.name for model in models] == models


@pytest.mark.parametrize(("name", "size"), [("recall", "tiny"), ("mixers_50m", "50m")])
def test_two_experiments_sweep_every_family(name, size):
    assert sorted(swept_models(name)) == sorted(model for model in GROUPS["model"] if model.endswith(f"_{size}"))


@pytest.mark.parametrize("size", ["7b", "15b"])
def test_the_large_experiments_shard_within_a_node_and_see_the_same_tokens(size):
    tnl, llama, windowed = (compose([f"experiment={family}_{size}"]) for family in ("tnl", "llama", "windowed"))
    assert (tnl.parallel.zero_stage, tnl.parallel.shard_ranks) == (3, 8)
    assert (llama.run.name, llama.train, llama.parallel) == (f"llama_{size}", tnl.train, tnl.parallel)
    assert (windowed.train, windowed.parallel) == (replace(tnl.train, precision="fp8"), tnl.parallel)
    assert (windowed.run.name, windowed.optimizer.kind) == (f"windowed_{size}", "muon")


def test_composing_a_config_changes_no_earlier_one():
    with hydra.initialize_config_module("tnl.configs", version_base="1.3"):
        configs = [hydra.compose("train", [f"model={family}_tiny"]) for family in ("delta", "llama", "delta")]
    assert [config.model.mixers for config in configs] == [["delta"], ["softmax"], ["delta"]]


def test_a_section_with_presets_still_takes_a_mapping():
    assert compose(["optimizer={lr:0.5}"]).optimizer.lr == 0.5


def test_an_experiment_sets_the_model_and_the_command_line_overrides_it():
    config = compose(["experiment=tnl_1b", "data=fineweb_edu", "train.steps=7"])
    assert (config.model.hidden_size, config.train.seq_len, config.train.steps) == (2048, 2048, 7)
    assert config.data.subset == "sample-10BT"
    llama = compose(["experiment=tnl_1b", "model=llama_1b"]).model
    assert (llama.hidden_size, llama.mixers) == (2048, ["softmax"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.step=5", "Did you mean train.steps"),
        ("+train.lr=0.1", "Did you mean optimizer.lr"),
        ("model=tnl_8b", "Choose one of .*tnl_0.4b"),
        ("train.steps=many", "train.steps"),
        ("train.steps=0", "train.steps must be positive"),
        ("optimizer.lr=nan", "optimizer.lr must be 0 or more"),
        ("optimizer=sgd", "Choose one of adamw, muon"),
        ("optimizer.momentum=1", "from 0 to below 1"),
        ("train.precision=fp16", "one of auto, bf16, fp8, fp32"),
        ("parallel.zero_stage=4", "one of 0, 1, 2, 3"),
        ("train.precision=a(1", "quote"),
        ("model=null", "Choose one of"),
        ("model.mixers=foo", r"model.mixers must be a list such as \[linear"),
        ("train.length_warmup=[5,64]", r"train.length_warmup must be a list such as \[\["),
        ("train.batch_size=6 train.micro_batch_size=4", "Set train.batch_size=8"),
        ("model.num_attention_heads=5", "must divide model.hidden_size=128"),
        ("+data.sources.a.paht=x", "Did you mean data.sources.a.path"),
        ("+data.sources.a.path=x data.path=y", "Set data.sources.NAME.path"),
        ("+data.sources.a.weight=2", "needs a path"),
        ("train.segment_len=64 parallel.sequence=2", "do not combine"),
        ("model=llama_tiny train.segment_len=64", "state of fixed size"),
        ("model=windowed_tiny model.window=null train.segment_len=64", "state of fixed size"),
        ("model=windowed_tiny model.queries_per_key=3", "must divide model.num_attention_heads=4"),
        ("model=sparse_tiny train.segment_len=64", "Use parallel.sequence instead"),
        ("model=sparse_tiny model.sparse_window=40", "must be a multiple of model.sparse_block=16"),
        ("model=llama_tiny model.rope_factor=4", "Set model.rope_original_length"),
        ("model=windowed_tiny model.rotary_fraction=0.1", "an even number above 0"),
        ("model.short_conv=1", "0, or from 2 to 8"),
        ("data=recall train.seq_len=255", "needs a train.seq_len of 256"),
        ("data=recall train.length_warmup=[[5,2]]", "take 4 tokens"),
        ("data=recall data.path=x", "data.path cannot apply"),
        ("data=recall data.recall_vocabulary=128", "of 132 or more"),
        ("model=tnn_tiny", "Set data.reset_documents=false"),
        ("parallel.sequence=2", "must divide the number of ranks"),
        ("train.length_warmup=[[5,100]]", "must divide train.seq_len=256"),
        ("train.length_warmup=[[5,64],[3,128]]", "in order of steps"),
        ("model.mixers=[softmax,linear]", r"model.lrpe_layers=\[\]"),
        ("model.mixers=[]", "one or more"),
        (
            "model.mixers=[mambo]",
            "takes delta, gla, hgrn, kda, linear, .*, softmax, sparse, tnn, or a class of your own",
        ),
        ("model.mixers=[no_such_package.Mixer]", "cannot be imported.*PYTHONPATH"),
        ("model.mixers=[pathlib.Path]", "must be a subclass of tnl.model.mixer.Mixer"),
        ("model.linear_kernel=lightning1 train.segment_len=64", "Set model.linear_kernel=lightning2"),
        ("train.steps=true", "train.steps is not a boolean"),
        ("model=llama_tiny model.softmax_kernel=cudnn", "Set data.reset_documents=false"),
    ],
)
def test_a_mistake_names_its_fix(overrides, message):
    with pytest.raises(ConfigError, match=message):
        compose(overrides.split())


@pytest.mark.parametrize(
    "path",
    [
        "~/my books/*.txt",
        "bücher (2).txt",
        "lang=en/[ab],c",
        "it's",
        "'tis",
        "007",
        "a\\",
        "${x}",
        "a\\${b",
        "${}",
        "${a:b}",
    ],
)
def test_paths_are_taken_as_written(path):
    assert compose([f"data.path={path}"]).data.path == path
    config = compose([f"data.sources.a.path={path}", "data.sources.a.weight=2", f"run.dir={path}"])
    assert (config.data.sources["a"].path, config.data.sources["a"].weight, config.run.dir) == (path, 2, path)


def test_an_interpolation_of_a_key_or_the_environment_still_resolves(monkeypatch):
    monkeypatch.setenv("PLACE", "here")
    config = compose(["run.name=d${model.hidden_size}_${x}", "run.dir=${oc.env:PLACE}/${run.seed}"])
    assert (config.run.name, config.run.dir) == ("d128_${x}", "here/0")
    assert compose(["run.name=${.seed}_${..train.steps}_${optimizer.betas[1]}"]).run.name == "0_200_0.95"


def test_the_batch_must_divide_among_the_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ConfigError, match=r"3 data ranks. Set train.batch_size=9"):
        compose([])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("parallel.shard_ranks=3", "must divide the number of ranks, 8"), ("parallel.sequence=4", "must be a multiple")],
)
def test_copies_of_a_sharded_model_must_hold_whole_groups_of_ranks(monkeypatch, overrides, message):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(ConfigError, match=message):
        compose(["parallel.zero_stage=3", "parallel.shard_ranks=2", overrides])


@pytest.mark.parametrize("mistake", ["train.step=5", "train.micro_batch_size=5"])
def test_the_command_fails_before_it_imports_pytorch_and_writes_nothing(tmp_path, mistake):
    code = "import sys; sys.modules['torch'] = None; from tnl.scripts.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "train", mistake], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")
    assert len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())
