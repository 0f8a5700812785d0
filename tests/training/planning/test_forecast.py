"""`tnl plan`, beside what was measured."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import slow
from ranks import run_ranks
from runs import SMALL, train

from tnl.common.errors import ConfigError
from tnl.configs.presets import preset_config
from tnl.scripts import plan
from tnl.training.planning.memory import peak_gib

RESULTS = Path(__file__).parents[3] / "docs" / "results"


@pytest.fixture
def planned(capsys):
    def of(*words):
        plan.main([*words, "json=true"])
        return json.loads(capsys.readouterr().out)

    return of


def measured(file, model, length):
    points = json.loads((RESULTS / file).read_text())["points"]
    return next(point for point in points if (point["model"], point["length"]) == (model, length))


@pytest.mark.parametrize(
    ("file", "model", "length"),
    [
        *(("tgs_h100.json", f"tnl_1b{fp8}", 32_768) for fp8 in ("", "+fp8")),
        *(slow("tgs_h100.json", f"tnl_0.4b{fp8}", 32_768) for fp8 in ("", "+fp8")),
        *(slow("tgs.json", f"tnl_3b{fp8}", 32_768) for fp8 in ("", "+fp8")),
        ("tgs.json", "llama_1b", 94_208),
        ("long.json", "tnl_0.4b", 262_144),
        ("long.json", "tnl_0.4b", 1_048_576),
    ],
)
def test_memory_is_within_10_and_speed_within_15_percent_of_a_measurement(planned, file, model, length):
    """The speeds of 1B and of segments had no part in the fit."""
    point = measured(file, model, length)
    preset, _, precision = model.partition("+")
    figures = planned(
        *(f"model={preset}", "model.vocab_size=64000", f"train.precision={precision or 'bf16'}", "gpus=1"),
        *(f"card={'h100' if 'h100' in file else 'h200'}", f"train.fused={point.get('fused', False)}"),
        *(f"train.seq_len={length}", f"train.batch_size={point['sequences']}", f"train.recompute={point['recompute']}"),
        f"train.micro_batch_size={point['sequences']}",
        f"train.segment_len={94_208 if length > 94_208 else 'null'}",
    )
    assert figures["memory_gib"] == pytest.approx(point["peak_memory_gib"], rel=0.1)
    assert figures["tgs"] == pytest.approx(point["tgs"], rel=0.15)


@pytest.mark.parametrize("model", json.loads((RESULTS / "tgs_families.json").read_text())["configs"])
@pytest.mark.sampled(3)
def test_every_familys_memory_estimate_is_from_2_percent_too_low_to_25_too_high(model):
    point = measured("tgs_families.json", model, 2048)
    path = [
        f"train.fused={point['fused']}",
        f"train.compile={point['compiled']}",
        f"train.recompute={point['recompute']}",
    ]
    config = preset_config(model, "train.seq_len=2048", "train.precision=bf16", *path)
    step = replace(config.train, micro_batch_size=point["sequences"])
    estimate = peak_gib(config.model, step, config.parallel, ranks=1)[point["recompute"]]
    assert 0.98 < estimate / point["peak_memory_gib"] < 1.25


@pytest.mark.parametrize(
    ("model", "precision", "recompute", "gib"),
    [
        ("mamba_0.4b", "bf16", "full:6+mlp", 76.7),
        slow("rwkv_0.4b", "bf16", "full:11+mlp", 73.0),
        slow("griffin_0.4b", "bf16", "none", 77.3),
        slow("s5_0.4b", "fp8", "full:5+mlp", 67.0),
    ],
)
def test_compiled_mixers_between_fused_matmuls_stayed_below_the_estimate_on_an_h200(model, precision, recompute, gib):
    path = [f"train.precision={precision}", "train.fused=true", "train.compile=true", f"train.recompute={recompute}"]
    config = preset_config(model, "train.seq_len=2048", *path)
    step = replace(config.train, micro_batch_size=46)
    assert 0.98 * gib < peak_gib(config.model, step, config.parallel, ranks=1)[recompute] < 1.2 * gib


def test_a_cluster_is_planned_in_tokens_with_no_corpus(planned):
    words = ["experiment=tnl_1b", "gpus=64", "train.tokens=300B", "train.batch_tokens=4M", "data.path=nowhere"]
    figures = planned(*words, "schedule.warmup_fraction=0.01", "tgs=100000")
    assert (figures["steps"], figures["warmup_steps"]) == (71_526, 715)
    assert figures["corpus_bytes"] == 2 * figures["tokens"] == 2 * 71_526 * 2**22
    assert figures["flops"] == pytest.approx(6 * figures["parameters"] * 300e9, rel=0.05)
    assert figures["gpu_hours"] == pytest.approx(300e9 / 100_000 / 3600 / (1 - figures["waiting_share"]), rel=1e-4)
    assert planned(*words, "link_gbit=10", "links=1")["waiting_share"] > 2 * figures["waiting_share"]


def test_it_says_what_rests_on_no_measurement(planned, capsys):
    plan.main(["experiment=windowed_7b", "card=a100", "train.precision=bf16"])
    said = capsys.readouterr().out
    assert "Not measured: this family, this size, Muon" in said
    assert "A100 80GB is not measured" in said
    assert "not measured" not in " ".join(planned("experiment=tnl_1b", "card=h200", "gpus=1")["grounds"]).lower()


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_checkpoint_has_the_planned_size(planned, text, tmp_path, optimizer):
    words = [f"optimizer.kind={optimizer}", "train.precision=bf16", "train.steps=1", "model.hidden_size=256"]
    run_ranks(1, train, text, tmp_path, *words, "validation.every=0")
    size = sum(path.stat().st_size for path in tmp_path.glob("checkpoints/*/*"))
    assert planned(*SMALL, *words, "gpus=1")["checkpoint_bytes"] == pytest.approx(size, rel=0.02)


def test_a_b200_is_faster_than_an_h200_by_a_factor_between_the_ratios_of_their_datasheets(planned):
    words = ["experiment=tnl_1b", "gpus=1", "train.precision=fp8"]
    assert 7.7 / 4.8 < planned(*words, "card=b200")["tgs"] / planned(*words, "card=h200")["tgs"] < 2250 / 989


def test_a_card_without_fp8_is_refused():
    with pytest.raises(ConfigError, match="no FP8"):
        plan.main(["experiment=tnl_1b", "card=a100", "train.precision=fp8"])
