"""transformers' models compute the same on our kernels as on their own PyTorch code."""

import sys

import pytest
import torch
import transformers
from helpers import DEVICE, error, gradients, slow, worst_error

from tnl.kernels import patching
from tnl.kernels.patching import restore_kernels, use_tnl_kernels
from tnl.model.convert.their_kernels import without_gpu_kernels

SHAPE = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "layer_types": ["linear_attention", "full_attention"], "initializer_range": 0.2,
    "pad_token_id": None, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
QWEN = SHAPE | {
    "head_dim": 16, "linear_num_value_heads": 4, "linear_num_key_heads": 2, "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}  # fmt: skip
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
LATENT = SHAPE | {
    "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16,
    "mlp_layer_types": ["dense"] * 2,
}  # fmt: skip
CONFIGS = {
    "qwen3_5_text": QWEN,
    "qwen3_next": QWEN | EXPERTS | {"linear_conv_kernel_dim": 3},
    "qwen3_5_moe_text": QWEN | EXPERTS,
    "kimi_linear": LATENT | {"linear_head_dim": 16, "linear_num_heads": 2},
    "bailing_hybrid": LATENT | {"head_dim": 16},
}
KINDS = ["qwen3_5_text", "kimi_linear", *map(slow, ["qwen3_next", "qwen3_5_moe_text", "bailing_hybrid"])]
IDS = torch.randint(64, (2, 70), generator=torch.Generator().manual_seed(0)).to(DEVICE)


@pytest.fixture
def model(request):
    kind = getattr(request, "param", KINDS[0])
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind]))
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) - 4 * name.endswith("dt_bias")  # so that states last
    with without_gpu_kernels(type(model)), torch.backends.cudnn.flags(allow_tf32=False):
        yield model.to(DEVICE).eval()
        restore_kernels(model)


@pytest.mark.parametrize("model", KINDS, indirect=True)
def test_logits_gradients_and_generated_tokens_stay_the_same(model, monkeypatch):
    def observe():
        result = model(IDS, labels=IDS, use_cache=False)
        mask = (torch.arange(9, device=DEVICE) >= torch.tensor([[0], [4]], device=DEVICE)).long()
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        steps = model.generate(IDS[:, :9], attention_mask=mask, **options).logits
        return result.logits, gradients(model, result.loss), torch.stack(steps)

    called = set()
    for name, op in patching.RECURRENCES.items():
        monkeypatch.setitem(patching.RECURRENCES, name, lambda *x, op=op, **y: called.add(op) or op(*x, **y))
    logits, expected_gradients, steps = observe()
    use_tnl_kernels(model)
    actual = observe()
    assert len(called) == 2
    assert error(actual[0], logits) < 1e-5 and error(actual[2], steps) < 1e-5
    assert worst_error(actual[1], expected_gradients) < 1e-4


@pytest.mark.parametrize("model", KINDS, indirect=True)
def test_packed_documents_equal_separate_ones(model):
    documents = IDS[0].split([1, 62, 7])
    with torch.no_grad():
        expected = torch.cat([model(ids[None], use_cache=False).logits for ids in documents], 1)
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
        batch = collate([{"input_ids": ids.tolist()} for ids in documents])
        batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
        use_tnl_kernels(model)
        assert model.config.use_cache and error(model(**batch).logits, expected) < 1e-5
        with pytest.raises(ValueError, match="A cache cannot keep packed documents apart"):
            model(**batch, use_cache=True)
        for change in ({"position_ids": None}, {"attention_mask": torch.ones_like(batch["input_ids"])}):
            with pytest.raises(ValueError, match="only with position_ids and without attention_mask"):
                model(**batch | change)
        with pytest.raises(ValueError, match="has only seq_idx"):
            model(batch["input_ids"], seq_idx=batch["seq_idx"])


def test_restoring_puts_everything_back_however_often_the_model_was_patched(model):
    owners = [sys.modules[type(model).__module__], type(model.model), type(model.model.layers[0].linear_attn.norm)]
    before = [dict(vars(owner)) for owner in owners]
    use_tnl_kernels(torch.nn.Sequential(model))
    use_tnl_kernels(model)
    assert all(dict(vars(owner)) != names for owner, names in zip(owners, before))
    restore_kernels(model)
    assert [dict(vars(owner)) for owner in owners] == before


def test_another_model_is_refused():
    with pytest.raises(ValueError, match="Linear has no layer that tnl's kernels can run"):
        use_tnl_kernels(torch.nn.Linear(2, 2))
