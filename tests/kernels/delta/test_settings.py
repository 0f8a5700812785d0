"""The launch settings: each is right, fits its card, and cuts the tokens well."""

import json
import os
import subprocess
import sys

import compile_delta
import interpreter
import pytest
import torch
import triton
from compile_delta import SHARED_BYTES, shape_of_each_setting
from delta_cases import assert_right, random_inputs, with_gate
from helpers import GPU, bounds

from tnl.kernels.delta import settings
from tnl.kernels.gpu import Gpu, gpu_of

EACH_SETTING = [
    pytest.param(capability, *shape, id=f"sm_{capability}-{shape[0]}-{shape[1]}-{shape[2]}")
    for capability in (86, 90)  # sm_80 and sm_89 have the settings of sm_86
    for shape in shape_of_each_setting(SHARED_BYTES[capability])
    if capability == 86 or shape[0] == torch.bfloat16
]


def use_settings_of(capability, monkeypatch):
    own = gpu_of(torch.device("cuda"))
    if own.shared_bytes < SHARED_BYTES[capability]:
        pytest.skip("this card has too little shared memory")
    monkeypatch.setattr(settings, "gpu_of", lambda _: own._replace(shared_bytes=SHARED_BYTES[capability]))


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["normalize_qk", "output_final_state", "v_is_weighted"])
@pytest.mark.parametrize(("capability", "dtype", "K", "V"), EACH_SETTING)
def test_every_setting_is_right(monkeypatch, nan_in_fresh_memory, capability, dtype, K, V, option):
    if option == "v_is_weighted" and dtype != torch.bfloat16:
        pytest.skip("only tiles on the tensor cores have been miscompiled")
    with_states = option == "output_final_state"
    use_settings_of(capability, monkeypatch)
    inputs = random_inputs(T=1200, G=2, H=2, K=K, V=V, dtype=dtype, slope=0.01, states=4 * with_states)
    options = {"cu_seqlens": bounds(1, 63, 1071, 65), "output_final_state": with_states, option: True}
    assert_right(inputs, backend="triton", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("floor", [-5.0, None, "no gate"])
@pytest.mark.parametrize(("capability", "dtype", "K", "V"), EACH_SETTING)
def test_every_setting_is_right_with_a_decay_per_channel(
    monkeypatch, nan_in_fresh_memory, capability, dtype, K, V, floor
):
    if floor != "no gate" and dtype != torch.bfloat16:
        pytest.skip("only tiles on the tensor cores have been miscompiled")
    use_settings_of(capability, monkeypatch)
    inputs = random_inputs(T=400, G=16, H=16, K=K, V=V, dtype=dtype, slope=0.01, states=4, per_channel=True)
    inputs.log_decay[..., ::2] = -5
    inputs, gate = (inputs, None) if floor == "no gate" else with_gate(inputs, floor)
    options = {"normalize_qk": True} if gate is None else {"gate": gate, "v_is_weighted": True}
    assert_right(inputs, backend="triton", cu_seqlens=bounds(1, 63, 271, 65), **options)


@pytest.mark.skipif(GPU, reason="a GPU runs every setting")
def test_the_presets_setting_meets_the_bound_of_bf16_in_the_interpreter(monkeypatch, nan_in_fresh_memory):
    interpreter.compute_bf16_rightly(monkeypatch)
    monkeypatch.setattr(settings, "SHORT_SPAN", 64)
    monkeypatch.setattr(settings, "SPLIT_COST", 0)
    inputs = random_inputs(T=200, G=1, H=1, dtype=torch.bfloat16, slope=0.01)
    assert_right(inputs, backend="triton", normalize_qk=True)


def compiled(capability, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, compile_delta.__file__, str(capability), *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.slow
@pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="that compiler spills 16 bytes in the reverse sweep")
def test_the_presets_sweeps_spill_nothing_on_hopper_and_two_gradient_programs_fit_at_once():
    kernels = compiled(90, "bfloat16,128,128")
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_BYTES[90]
    assert [kernel["spilled"] for kernel in kernels if kernel["kernel"] == "sweep_kernel"] == [0, 0]
    [gradient] = (kernel for kernel in kernels if kernel["kernel"] == "gradient_kernel")
    assert gradient["shared"] < SHARED_BYTES[90] // 2 - 1024


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shape"), [(90, "bfloat16,128,128"), (86, "bfloat16,256,256")])
def test_the_kernels_of_a_decay_per_channel_fit_and_on_hopper_two_chunks_fit_at_once(capability, shape):
    kernels = compiled(capability, "--per-channel", "--quick", shape)
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_BYTES[capability]
    of_chunks = [kernel for kernel in kernels if kernel["kernel"] in ("scores_kernel", "channel_gradient_kernel")]
    assert [kernel["shared"] < SHARED_BYTES[90] // 2 - 1024 for kernel in of_chunks] == [True, True]


@pytest.mark.parametrize(
    ("rows", "length", "span"),
    [(92, 1024, 6 * 1024), (12, 8192, 8192), (1, 94208, 5888), (2, 47104, 5888), (1, 9, 261)],
)
def test_a_span_holds_whole_rows_where_those_fill_the_card(monkeypatch, rows, length, span):
    monkeypatch.setattr(settings, "gpu_of", lambda _: Gpu(132, SHARED_BYTES[90]))
    x = torch.empty(rows * length, 8, 128, dtype=torch.bfloat16, device="meta")
    assert settings.span_length(x, x, documents=rows) == span
