"""What is particular to KDA and latent attention. `convert/test_kda.py` compares them with transformers."""

from dataclasses import asdict

import pytest
import torch
from helpers import DEVICE, error, gradients, small_model, worst_error
from peft import LoraConfig, get_peft_model

from tnl.common.errors import ConfigError
from tnl.configs.load import compose
from tnl.model.configuration import TnlConfig
from tnl.model.mixer import OptimizerRole
from tnl.model.modeling import TnlForCausalLM

HYBRID = ["model=kda_hybrid_tiny", "model.mixers=[kda,mla]"]


def new_model(*overrides):
    return TnlForCausalLM(TnlConfig(**asdict(compose([*HYBRID, "model.vocab_size=384", *overrides]).model)))


@pytest.mark.parametrize(
    ("overrides", "fastest", "for_muon"),
    [([], -0.5, {"qkv", "gate", "decay", "out"}), (["model.kda_floor=null", "model.kda_rank=8"], -1.6, {"qkv", "out"})],
)
def test_a_new_model_remembers_and_muon_takes_only_its_large_matrices(overrides, fastest, for_muon):
    model = new_model(*overrides)
    roles, (kda, mla) = model.optimizer_roles(), (block.mixer for block in model.model.layers[:2])
    log_decay = kda.forget_gate().log_decay(torch.zeros(()))
    assert fastest - 1e-3 < log_decay.min() < -0.05 < log_decay.max() < -0.999e-3
    for mixer, expected in ((kda, for_muon), (mla, {"q", "kv", "kv_up", "out"})):
        names = {name for name, x in mixer.named_parameters() if roles[x] is OptimizerRole.MATRIX}
        assert names == {f"{name}.weight" for name in expected}


def test_the_triton_kernels_give_the_gradients_of_the_pytorch_path():
    shape = ["model=kda_tiny", "model.num_hidden_layers=1", "model.state_key_heads=1"]
    plain = small_model(*shape, "model.backend=torch", device=DEVICE).double()
    fused = small_model(*shape, "model.backend=triton", device=DEVICE)
    fused.load_state_dict(plain.state_dict())
    ids, cu_seqlens = torch.randint(384, (1, 20), device=DEVICE), torch.tensor([0, 3, 20], device=DEVICE)
    actual, expected = (gradients(each, each(ids, targets=ids, cu_seqlens=cu_seqlens).loss) for each in (fused, plain))
    assert worst_error(actual, expected) < 1e-4


def test_an_overflow_reaches_the_loss_instead_of_an_ops_check():
    model = small_model(*HYBRID)
    model.model.embed_tokens.weight.data[7] = torch.inf
    ids = torch.tensor([[1, 7, 2]])
    assert model(ids, targets=ids).loss.isnan()


@torch.no_grad()
def test_the_caches_hold_only_the_latent_and_the_shared_key():
    model = small_model(*HYBRID, "model.mla_rank=20", "model.mla_shared_size=4")
    cache = model(torch.randint(384, (2, 9)), use_cache=True).past_key_values
    assert [x.shape for x in cache.states[1]] == [(2, 1, 9, 24)]
    assert [x.shape for x in model.model.layers[1].empty_slots(2, 50, torch.device("cpu"))] == [(2, 50, 24)]


@pytest.mark.parametrize(("fraction", "has_order"), [(0, False), (0.5, True)])
def test_without_rotary_embeddings_latent_attention_has_no_positions(fraction, has_order):
    model = small_model(*HYBRID, "model.mixers=[mla]", "model.num_hidden_layers=1", f"model.rotary_fraction={fraction}")
    first, second = model(torch.tensor([[1, 2, 3, 4], [3, 1, 2, 4]])).logits[:, -1]
    assert (error(first, second) > 1e-5) == has_order


def test_an_adapter_takes_part_in_decoding_from_the_latents():
    model, ids = small_model(*HYBRID, "model.mla_query_rank=8"), torch.randint(384, (1, 9))
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    model = get_peft_model(model, LoraConfig(target_modules=["kv_up"], init_lora_weights=False, lora_alpha=64))
    static = model.generate(ids, cache_implementation="static", **options)
    assert error(torch.cat(static.logits), model(static.sequences).logits[0, -4:-1]) < 1e-5


def test_under_autocast_both_mixers_run_and_stay_close():
    model, ids = small_model(*HYBRID, "model.mla_query_rank=8", "model.kda_rank=8"), torch.randint(384, (1, 30))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(ids, targets=ids).loss
    assert error(loss, model(ids, targets=ids).loss) < 0.01
    assert all(gradient.isfinite().all() for gradient in gradients(model, loss).values())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.mla_shared_size=5", "rotary_fraction=1.0 of mla's 5 shared ones is 5"),
        ("model.kda_floor=5", "kda_floor must be negative"),
        ("model.rope_factor=2", "Set model.rope_original_length"),
        ("model.softmax_kernel=cudnn", "cannot keep packed documents apart"),
    ],
)
def test_options_that_do_not_fit_are_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        compose([*HYBRID, override])
