import json
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ranks import run_ranks

from tnl.benchmarks.tgs import Options
from tnl.benchmarks.tgs.steps import measure_length
from tnl.common.errors import ConfigError
from tnl.scripts import bench
from tnl.training.step.engine import Engine
from tnl.training.world import World

QUICK = ["tokens=128", "seconds=0", "model.num_hidden_layers=1", "wandb.mode=disabled"]


def run_tgs(out, fault, *words):
    """Every step takes at least 0.1 s. Returns the shapes of the steps that were run."""
    step, shapes = Engine.step, []

    def slow_step(self, batches, lr):
        shapes.append(tuple(batches[0].input_ids.shape))
        if shapes[-1][1] == 64 and fault:
            raise fault
        time.sleep(0.1)
        return step(self, batches, lr)

    Engine.step = slow_step
    bench.main(["tgs", f"out={out}", *QUICK, *words])
    return set(shapes)


def points(out):
    return {(point["model"], point["length"]): point for point in json.loads((out / "tgs.json").read_text())["points"]}


@pytest.mark.slow
def test_two_ranks_time_whole_steps_and_draw_them(tmp_path):
    models = "models=[tnl_tiny,tnl_tiny+lightning1,llama_tiny]"
    assert run_ranks(2, run_tgs, tmp_path, None, models, "lengths=[48,128]") == [{(2, 48), (1, 128)}] * 2
    assert len(points(tmp_path)) == 6
    for (_, length), point in points(tmp_path).items():
        assert 0 < point["tgs_min"] <= point["tgs"] <= point["tgs_max"] < 128 // length * length / 0.1
    assert points(tmp_path)["tnl_tiny+lightning1", 48]["kernels"] == ["Lightning Attention-1 (PyTorch)"]
    assert f"{points(tmp_path)['llama_tiny', 128]['tgs']:,.0f}" in (tmp_path / "tgs.md").read_text()
    assert (tmp_path / "tgs.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_an_interrupted_benchmark_goes_on_and_out_of_memory_is_a_result(tmp_path):
    words = ["models=[tnl_tiny]", "lengths=[32,64,256]", "train.segment_len=128"]
    with pytest.raises(InterruptedError):
        run_ranks(1, run_tgs, tmp_path, InterruptedError, *words)
    assert list(points(tmp_path)) == [("tnl_tiny", 32)]
    assert run_ranks(1, run_tgs, tmp_path, torch.OutOfMemoryError, *words) == [{(2, 64), (1, 256)}]
    assert ["tgs" in point for point in points(tmp_path).values()] == [True, False, True]
    assert "OOM" in (tmp_path / "tgs.md").read_text()
    assert (tmp_path / "long.png").exists()
    with pytest.raises(ConfigError, match="tnl_tiny had other settings"):
        run_ranks(1, run_tgs, tmp_path, None, *words, "train.recompute=full")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"\xff",
        b'{"version": "1"}',
        b'{"version": 1}',
        b'{"setup": {}, "configs": {"tnl_tiny": {}}, "points": []}',
        b'{"setup": {}, "configs": {}, "points": [{"model": "tnl_tiny"}]}',
    ],
)
def test_damaged_measurements_are_named_and_kept(tmp_path, monkeypatch, content):
    monkeypatch.setattr(World, "connect", lambda *_: None)
    (tmp_path / "tgs.json").write_bytes(content)
    with pytest.raises(ConfigError, match=r"tgs\.json is damaged\. Remove it"):
        bench.main(["tgs", f"out={tmp_path}", "models=tnl_tiny", *QUICK])
    assert (tmp_path / "tgs.json").read_bytes() == content


@pytest.mark.slow
def test_fp8_is_measured_and_drawn_beside_bf16(tmp_path):
    run_ranks(1, run_tgs, tmp_path, None, "models=[tnl_tiny,tnl_tiny+fp8,llama_tiny+fp8]", "lengths=[128]")
    configs = json.loads((tmp_path / "tgs.json").read_text())["configs"]
    assert [config["train"]["precision"] for config in configs.values()] == ["auto", "fp8", "fp8"]
    assert "LLaMA, FlashAttention-2, FP8" in (tmp_path / "tgs.md").read_text()


@pytest.mark.parametrize(
    ("seconds", "retries", "kernel", "steps"),
    [(3.0, 0, "flash", 1), (3.0, 1, "flash", 2), (3.0, 0, "cudnn", 2), (1.0, 0, "flash", 2)],
)
def test_a_long_step_that_set_nothing_up_is_timed_once_with_its_update(monkeypatch, seconds, retries, kernel, steps):
    """A GPU's step returns while its update, of a quarter of a second here, is still running."""
    gpu = SimpleNamespace(now=0.0, queued=0.25, steps=0)

    def synchronize(_=None):
        gpu.now, gpu.queued = gpu.now + gpu.queued, 0.0

    def step(batches, lr):
        synchronize()
        gpu.now, gpu.queued, gpu.steps = gpu.now + seconds, 0.25, gpu.steps + 1
        return SimpleNamespace(skipped=False)

    engine = mock.Mock(step=step, flops_per_token=lambda _: 1.0, take_peak_memory_gib=lambda: 1.0)
    engine.world = SimpleNamespace(device=torch.device("cpu"), on_gpu=True, on_main=lambda function: function())
    engine.config.train = SimpleNamespace(cuda_graph=False, compile=False, precision="bf16")
    engine.config.model.softmax_kernel = kernel
    engine.model.config.vocab_size, engine.mesh.sequence_ranks = 10, 1
    monkeypatch.setattr("tnl.training.reporting.metrics.time", SimpleNamespace(perf_counter=lambda: gpu.now))
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda _: {"num_alloc_retries": retries * gpu.steps})
    point = measure_length(engine, Options(out="unused", tokens=130, steps=1, seconds=0), 130)
    assert point["tgs"] == pytest.approx(130 / (seconds + 0.25))
    assert gpu.steps == steps
