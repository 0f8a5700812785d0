"""What is particular to Gated DeltaNet and Mamba-2. `convert/test_native.py` compares them with transformers."""

from dataclasses import asdict

import pytest
import torch
from helpers import DEVICE, gradients, slow, small_model, worst_error

from tnl.common.errors import ConfigError
from tnl.configs.catalogue import sizes
from tnl.configs.load import compose
from tnl.configs.presets import preset_config
from tnl.kernels.recurrence.steps import decay_and_strength
from tnl.model.configuration import TnlConfig
from tnl.model.mixer import OptimizerRole
from tnl.model.modeling import TnlForCausalLM
from tnl.training.planning.memory import meta_model
from tnl.training.planning.precision import misfit_widths

BOTH = ["model=delta_tiny", "model.mixers=[delta,mamba2]"]


@pytest.mark.parametrize("size", [size if size in ("tiny", "50m", "0.4b") else slow(size) for size in sizes()])
@pytest.mark.sampled(3)
def test_each_preset_has_about_tnls_parameters_and_widths_that_fp8_takes(size):
    families = ("tnl", "delta", "delta_hybrid", "mamba2", "kda", "kda_hybrid")
    tnl, *others = (preset_config(f"{family}_{size}").model for family in families)
    expected = pytest.approx(meta_model(tnl).num_parameters(), rel=0.03 if size == "tiny" else 0.011)
    assert [meta_model(model).num_parameters() for model in others] == [expected] * 5
    assert not any(map(misfit_widths, others))


def test_the_triton_kernels_give_the_gradients_of_the_pytorch_path():
    plain = small_model(*BOTH, "model.state_key_heads=1", "model.backend=torch", device=DEVICE).double()
    fused = small_model(*BOTH, "model.state_key_heads=1", "model.backend=triton", device=DEVICE)
    fused.load_state_dict(plain.state_dict())
    ids, cu_seqlens = torch.randint(384, (1, 20), device=DEVICE), torch.tensor([0, 3, 20], device=DEVICE)
    actual, expected = (gradients(each, each(ids, targets=ids, cu_seqlens=cu_seqlens).loss) for each in (fused, plain))
    assert worst_error(actual, expected) < 1e-4


def test_a_new_model_remembers_and_muon_takes_only_its_large_matrices():
    model = TnlForCausalLM(TnlConfig(**asdict(compose([*BOTH, "model.vocab_size=384"]).model)))
    roles = model.optimizer_roles()
    for block in model.model.layers:
        step_bias, log_rate = block.mixer.step_bias, block.mixer.log_rate
        log_decay, step = decay_and_strength(torch.zeros(1, len(log_rate)), step_bias, log_rate)
        assert 0.999e-3 < step.min() < step.max() < 0.1001
        assert 0.999 < (-log_decay / step).min() < (-log_decay / step).max() < 16.001
        for_muon = {name for name, x in block.mixer.named_parameters() if roles[x] is OptimizerRole.MATRIX}
        assert for_muon == {"qkv.weight", "gate.weight", "out.weight"}


def test_an_overflow_reaches_the_loss_instead_of_an_ops_check():
    model = small_model(*BOTH)
    model.model.embed_tokens.weight.data[7] = torch.inf
    ids = torch.tensor([[1, 7, 2]])
    assert model(ids, targets=ids).loss.isnan()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.state_key_heads=3", "state_key_heads=3 must divide the 4 heads"),
        ("model.num_attention_heads=3", "must divide model.hidden_size"),
    ],
)
def test_heads_that_do_not_fit_are_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        compose([*BOTH, override])
