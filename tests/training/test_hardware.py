"""Peak rates, and the MFU that is measured against them."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from ranks import run_ranks
from runs import SMALL, column, commands, train

from tnl.training import hardware


def peak_tflops(name, dtype=torch.bfloat16):
    """For a device of that name, on which a matmul is timed at 1 TFLOP/s."""
    clock = (tick * 2 * 8192**3 / 1e12 for tick in range(100))
    with (
        mock.patch.object(hardware, "device_name", return_value=name),
        mock.patch.object(hardware, "time", perf_counter=clock.__next__),
        mock.patch.object(torch, "Generator"),
        mock.patch.object(torch, "randn", return_value=torch.ones(1, 1)),
    ):
        return hardware.peak_flops.__wrapped__(torch.device("cuda"), dtype) / 1e12


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("A100-SXM4-40GB", 312),
        ("NVIDIA A100-PCIE-40GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA B200", 2250),
        ("NVIDIA B300 SXM6 AC", 2250),
        ("NVIDIA GB200", 2500),
        ("NVIDIA GB300", 2500),
    ],
)
def test_a_listed_card_has_its_datasheets_rate_in_bf16_alone(name, tflops):
    assert peak_tflops(name) == tflops
    assert peak_tflops(name, torch.float32) == pytest.approx(1)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA RTX A1000",
        "NVIDIA RTX A1000 6GB Laptop GPU",
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "NVIDIA H100 PCIe MIG 3g.40gb",
        "NVIDIA H200 MIG 1g.18gb",
        "GRID A100-4C",
        "NVIDIA H100-20C",
        "NVIDIA H100L-47C",
        "NVIDIA A10",
        "NVIDIA H20",
    ],
)
def test_a_device_that_only_looks_like_a_listed_one_is_measured(name):
    assert peak_tflops(name) == pytest.approx(1)


def train_at_a_peak_of_one_teraflop(*arguments):
    hardware.peak_flops = lambda device, dtype: 1e12
    train(*arguments)


@pytest.mark.parametrize("sharing", [1, 2])
def test_mfu_equals_a_calculation_by_hand(text, tmp_path, sharing):
    run_ranks(2, train_at_a_peak_of_one_teraflop, text, tmp_path, "train.steps=2", f"parallel.sequence={sharing}")
    projections = 4 * 32 * 32  # q, k, v and out
    gate = 2 * 32 * 16
    feed_forward = 3 * 32 * 64
    weights = 2 * (projections + gate + feed_forward) + 32 * 384  # two layers, and the logits
    attention = 2 * (4 * 32 * 16 + 4 * 16 * 16)  # 4 K V for two heads, and LRPE doubles the first layer's K
    flops_of_a_step = 8 * 32 * 3 * (2 * weights + attention)  # the backward pass costs two forward ones
    expected = [flops_of_a_step / seconds / 2e12 for seconds in column(tmp_path, "seconds")]  # on two devices
    assert column(tmp_path, "mfu") == pytest.approx(expected, rel=1e-9)


def test_a_cpu_has_no_mfu_because_its_peak_cannot_be_measured_while_it_is_busy(text, tmp_path):
    [[said]] = run_ranks(1, commands, tmp_path, [*SMALL, f"data.path={text}", "train.steps=2", "run.dir=run"])
    assert column(tmp_path / "run", "mfu") == [None, None]
    assert "MFU" not in said


@pytest.mark.parametrize("variable", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_training_turns_on_expandable_segments_unless_the_user_configured_the_allocator(variable):
    with (
        mock.patch.dict(os.environ, {variable: "max_split_size_mb:64"} if variable else {}, clear=True),
        mock.patch.object(torch._C, "_accelerator_setAllocatorSettings") as configure,
        mock.patch.object(torch.cuda, "set_per_process_memory_fraction"),
    ):
        hardware.configure_allocator(torch.device("cuda", 0), limit_gib=None)
    assert configure.call_args_list == ([] if variable else [mock.call("expandable_segments:True")])


@pytest.mark.gpu
def test_expandable_segments_take_effect_after_cuda_has_started():
    script = """
import torch
from tnl.training.hardware import configure_allocator

before = torch.empty(2**26, device="cuda")
configure_allocator(before.device, limit_gib=None)
after = torch.empty(2**27, device="cuda")
print(sorted(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()))
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "[False, True]\n"
