import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import slow

from tnl.common.errors import ConfigError
from tnl.configs.load import compose
from tnl.configs.schema import recompute_levels
from tnl.kernels import backend
from tnl.training.planning import memory, plan
from tnl.training.planning.recomputation import with_common_recomputation
from tnl.training.reporting import summary
from tnl.training.world import World

GPU = World(0, 1, torch.device("cuda", 0))


@pytest.fixture(autouse=True)
def a_large_card(monkeypatch):
    monkeypatch.setattr(memory, "memory_gib", lambda _: 139.0)
    monkeypatch.setattr(backend, "triton_obstacle", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))


def planned(*overrides, tokenizer_size=64_000):
    return plan.resolve(compose(overrides), GPU, vocabulary=tokenizer_size)


@pytest.mark.parametrize(
    ("overrides", "lean", "fast"),
    [
        ("model=tnl_1b train.precision=fp8", "mlp", "none"),
        ("model=tnl_1b train.precision=fp8 train.memory_limit_gib=50", "full", "mlp"),
        slow("model=delta_hybrid_0.4b", "mlp", "none"),
    ],
)
def test_auto_gives_the_leaner_level_to_as_few_blocks_as_the_memory_needs(overrides, lean, fast):
    config = planned("train.seq_len=94208", "train.memory_limit_gib=78", *overrides.split())
    levels = recompute_levels(config.train.recompute, config.model.num_hidden_layers)
    count = levels.count(lean)
    assert 0 < count < len(levels) and levels == [lean] * count + [fast] * (len(levels) - count)
    peak = memory.peak_estimator(config.model, config.train, config.parallel, ranks=1)
    assert peak(config.train.recompute) <= 0.98 * config.train.memory_limit_gib < peak(f"{lean}:{count - 1}+{fast}")
    assert f"({lean} in {count} and {fast} in {len(levels) - count} blocks)" in summary._memory(config, GPU, True)
    assert f"train.recompute={'full' if fast == 'mlp' else 'elementwise or mlp'}" in summary.memory_advice(config, GPU)


@pytest.mark.parametrize(("limit", "choice"), [("null", "none"), (4, "full")])
def test_auto_recomputes_nothing_if_all_fits_and_everything_if_nothing_does(limit, choice):
    assert planned("model=tnl_0.4b", "train.seq_len=94208", f"train.memory_limit_gib={limit}").train.recompute == choice


def test_filling_the_memory_leaves_a_small_micro_batch_its_graph():
    shape = ["model=tnl_0.4b", "train.precision=fp8", "train.seq_len=16384", "train.micro_batch_size=1"]
    with_graph, without = (
        planned(*shape, "train.memory_limit_gib=13", f"train.cuda_graph={asked}").train for asked in ("null", "false")
    )
    assert with_graph.cuda_graph
    assert recompute_levels(with_graph.recompute, 24).count("full") > recompute_levels(without.recompute, 24).count(
        "full"
    )


@pytest.mark.parametrize("choice", ["mlp:5", "mlp:-1+none", "auto:5+none", "mlp+none", "full:1+mlp:2+none"])
def test_a_malformed_mixture_is_refused(choice):
    with pytest.raises(ConfigError, match=r"train.recompute must be .* two levels as in mlp:5\+none"):
        planned(f"train.recompute={choice}")


def test_all_ranks_take_the_choice_of_the_one_with_least_memory():
    choices = ["mlp:5+none", "full:1+mlp", "mlp", "full:2+mlp", "none"]
    world = mock.Mock(on_all=lambda _: choices)
    agreed = [with_common_recomputation(compose([f"train.recompute={own}"]), world) for own in choices[:2]]
    assert [config.train.recompute for config in agreed] == ["full:2+mlp"] * 2


def test_a_gpu_gets_fused_bf16_and_a_micro_batch_that_divides_the_batch():
    config = planned("train.seq_len=8192", "train.batch_size=6", tokenizer_size=50_257)
    assert (config.train.precision, config.train.fused, config.train.micro_batch_size) == ("bf16", True, 3)
    assert config.model.vocab_size == 50_304


@pytest.mark.parametrize(
    ("overrides", "capability", "fused", "compiled"),
    [
        ("model=tnl_50m", 9, True, False),
        ("model=llama_50m", 9, True, False),
        ("model=windowed_50m", 9, True, False),
        ("model=kda_hybrid_50m", 9, True, True),
        ("model=tnl_50m model.learn_lrpe=true", 9, True, True),
        ("model=hgrn_50m model.experts=8", 9, True, True),
        ("model=hgrn_50m", 9, False, True),
        ("model=hgrn_50m train.fused=true", 9, True, True),
        ("model=hgrn_50m train.compile=false", 9, True, False),
        ("model=hgrn_50m train.precision=fp8", 9, True, True),
        ("model.intermediate_size=100", 9, False, True),
        ("train.fused=false", 9, False, True),
        ("model=tnl_50m", 8, False, True),
        ("train.fused=true", 8, True, False),
        ("train.precision=fp32", 9, False, True),
    ],
)
def test_bf16_is_fused_on_hopper_and_compiles_what_is_not(monkeypatch, overrides, capability, fused, compiled):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    train = planned(*overrides.split(), "train.recompute=none", "train.cuda_graph=false").train
    assert (train.fused, train.compile) == (fused, compiled)


@pytest.mark.parametrize(
    ("overrides", "compiled"),
    [
        ("parallel.zero_stage=2", True),
        ("parallel.zero_stage=2 parallel.overlap_communication=true", False),
        ("parallel.zero_stage=3", True),
        ("parallel.zero_stage=3 parallel.overlap_communication=true train.compile=true", True),
        ("model.backend=torch", False),
    ],
)
def test_a_gpu_compiles_by_default_only_where_that_is_safe(overrides, compiled):
    assert planned(*overrides.split(), "train.fused=false").train.compile is compiled


def longest_point(file, model):
    points = json.loads((Path(__file__).parents[3] / "docs" / "results" / file).read_text())["points"]
    return max((point for point in points if point["model"] == model), key=lambda point: point["length"])


def estimate_at(point, *overrides):
    model, _, precision = point["model"].partition("+")
    shape = [f"train.seq_len={point['length']}", *(f"train.{n}batch_size={point['sequences']}" for n in ("", "micro_"))]
    config = planned(
        f"model={model}",
        f"train.precision={precision or 'bf16'}",
        f"train.recompute={point['recompute']}",
        *shape,
        *overrides,
    )
    return memory.peak_gib(config.model, config.train, config.parallel, ranks=1)[point["recompute"]]


@pytest.mark.parametrize(
    ("model", "recompute", "gib"),
    [
        ("tnl_0.4b", "elementwise", 63.1),
        ("llama_0.4b", "none", 66.5),
        slow("tnl_1b", "mlp", 63.0),
        slow("llama_1b", "mlp", 56.6),
        slow("tnl_3b", "full", 74.8),
        slow("llama_3b", "full", 73.6),
    ],
)
def test_the_memory_estimate_is_near_each_peak_of_the_compiled_path_on_an_h200(model, recompute, gib):
    point = {"model": model, "length": 94_208, "sequences": 1, "recompute": recompute}
    assert estimate_at(point, "train.fused=false") == pytest.approx(gib, rel=0.08)


@pytest.mark.parametrize("precision", ["", "+fp8"])
@pytest.mark.parametrize(
    "model",
    ["tnl_0.4b", "delta_hybrid_0.4b", *map(slow, ("tnl_1b", "tnl_3b", "llama_0.4b", "llama_3b", "sparse_0.4b"))],
)
def test_on_the_fused_sublayers_it_is_at_most_2_percent_below_the_peak(model, precision):
    point = longest_point("tgs_h100.json" if "delta" in model else "tgs.json", model + precision)
    assert 0.98 < estimate_at(point) / point["peak_memory_gib"] < 1.08


@pytest.mark.parametrize(
    ("model", "rows", "length", "gib"),
    [
        ("tnl_0.4b", 6, 4096, 25.8),
        ("tnl_1b", 10, 3072, 47.5),
        ("llama_0.4b", 8, 2048, 17.5),
    ],
)
def test_without_recomputation_the_estimate_is_a_little_above_the_peak_on_an_h200(model, rows, length, gib):
    batch = [f"train.seq_len={length}", f"train.batch_size={rows}", f"train.micro_batch_size={rows}"]
    config = planned(f"model={model}", *batch, "train.fused=false", tokenizer_size=50_257)
    assert gib < memory.peak_gib(config.model, config.train, config.parallel, ranks=1)["none"] < 1.1 * gib


@pytest.mark.parametrize(
    ("overrides", "graph"),
    [
        ("", True),
        ("train.batch_size=46 train.micro_batch_size=46", False),
        ("train.batch_size=46 train.micro_batch_size=46 train.precision=fp8 train.memory_limit_gib=78", True),
        ("train.precision=fp8 train.memory_limit_gib=13", False),
        ("parallel.zero_stage=2", False),
        ("train.segment_len=512", False),
        ("train.cuda_graph=false", False),
    ],
)
def test_a_cuda_graph_is_chosen_where_it_helps_and_fits(overrides, graph):
    assert (
        planned("model=tnl_0.4b", "train.seq_len=2048", "train.batch_size=4", *overrides.split()).train.cuda_graph
        is graph
    )


def test_fp8_compiles_only_a_mixer_with_steps_of_its_own():
    compiled = [
        planned(f"model={family}_50m", "train.precision=fp8").train.compile for family in ("tnl", "llama", "hgrn")
    ]
    assert compiled == [False, False, True]


def test_a_card_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    with pytest.raises(ConfigError, match=r"The NVIDIA A100 has no FP8.*Set train.precision=bf16"):
        planned("train.precision=fp8")


def test_resolving_leaves_the_users_config_as_it_was():
    asked = compose([])
    plan.resolve(asked, GPU, vocabulary=300)
    assert asked == compose([])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=llama_tiny", "train.precision=fp32"], "train.precision=bf16"),
        (["model.hidden_size=1024"], "Raise model.num_attention_heads"),
        (["model.vocab_size=300"], "below the tokenizer's"),
        (["train.precision=fp8", "model.intermediate_size=100"], "multiple of 32"),
        (["train.fused=true", "model.intermediate_size=100"], "multiple of 32"),
        (["train.fused=true", "train.precision=fp32"], "needs train.precision=bf16 or fp8"),
        (["train.cuda_graph=true", "parallel.zero_stage=3"], "needs ZeRO-1"),
    ],
)
def test_what_the_hardware_or_tokenizer_rules_out_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        planned(*overrides)


@pytest.mark.parametrize(
    ("precision", "capability", "advice"), [("bf16", 9, "times as fast"), ("fp8", 12, "tuned for")]
)
def test_the_summary_says_what_fp8_would_gain_or_where_it_is_not_tuned(monkeypatch, precision, capability, advice):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    assert advice in summary._fp8_advice(planned(f"train.precision={precision}"), GPU)


@pytest.mark.slow
def test_a_rank_of_a_sequence_is_planned_to_hold_the_keys_and_values_of_whole_rows():
    def peak(length, ranks):
        config = compose(["model=sparse_0.4b", "model.vocab_size=128", f"train.seq_len={length}"])
        config.train.precision, config.parallel.sequence = "bf16", ranks
        return memory.peak_gib(config.model, config.train, config.parallel, ranks=4)["none"]

    assert peak(2**16, 4) - peak(2**14, 1) >= 0.99 * 6 * 2**16 * (2 * 4 * 128) * 2 / 2**30  # six layers, in bf16
