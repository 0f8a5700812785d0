"""The step in place, and transformers' static cache on it."""

import pytest
import torch
from exports import exported, load_remote
from families import MODELS
from helpers import DEVICE, error, small_model
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CompileConfig

from tnl.model.decoding.cache import TnlCache
from tnl.model.decoding.slots import Slots
from tnl.model.decoding.step import advance

STATIC = {"cache_implementation": "static", "max_new_tokens": 6, "do_sample": False}


class NoReading(TorchDispatchMode):
    """Fails at an op that would make the host wait for a GPU, which a CUDA graph cannot record."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output} & set(op.tags) and "nonzero" not in op.name(), op
        assert "lift_fresh" not in op.name(), "a tensor made of the host's values"
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
@pytest.mark.sampled(2)
def test_the_kernels_give_the_forward_passes_logits_without_reading_or_moving_a_tensor(family):
    is_gpu = DEVICE.type == "cuda"  # where softmax layers need bf16
    sizes = ["model.hidden_size=32", "model.intermediate_size=16", "model.vocab_size=24"]
    model = small_model(*MODELS[family], *sizes, device=DEVICE).to(torch.bfloat16 if is_gpu else torch.float32)
    ids, cache = torch.randint(24, (1, 47), device=DEVICE), TnlCache()
    expected = model(ids).logits[0, -2:]
    model(ids[:, :-2], cache=cache)
    slots = Slots.empty(model.model.layers, rows=1, capacity=50, device=DEVICE)
    slots.fill(0, model.model.layers, cache.states, length=45)
    model.config.backend = "triton"
    for module in model.modules():
        if hasattr(module, "backend"):
            module.backend = "triton"
    tokens = ids[0, -2:, None].unbind()
    with NoReading():
        logits = [advance(model, token, slots) for token in tokens]
    assert error(torch.cat(logits), expected) < (3e-2 if is_gpu else 1e-5)


@pytest.mark.parametrize("family", ["tnl", "llama", "windowed", "delta", "mla"])
def test_a_static_cache_gives_the_same_tokens_for_padded_rows_call_after_call(family):
    model = small_model(*MODELS[family])
    for _ in range(2):
        ids, mask = torch.randint(384, (2, 50)), (torch.arange(50) >= torch.tensor([[0], [47]])).long()
        expected = model.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=False)
        assert torch.equal(model.generate(ids, attention_mask=mask, **STATIC), expected)
    assert model._static_slots[1].positions.tolist() == [55, 8]


@pytest.mark.parametrize("source", ["export", "windowed"])
@pytest.mark.sampled(2)
def test_transformers_compiles_the_step_whole_and_once(source):
    torch.compiler.reset()
    model = load_remote(exported().folder) if source == "export" else small_model(*MODELS[source])
    graphs = []
    config = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph)
    config._compile_all_devices = True
    for length in (9, 30):
        ids = torch.randint(256, (2, length))
        expected = model.generate(ids, max_new_tokens=6, do_sample=False)
        assert torch.equal(model.generate(ids, compile_config=config, **STATIC), expected)
    assert len(graphs) == 1


def test_an_adapter_takes_part_in_the_step():
    model, ids = small_model(), torch.randint(384, (1, 9))
    plain = model.generate(ids, **STATIC)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64))
    adapted = model.generate(ids, **STATIC)
    assert torch.equal(adapted, model.generate(ids, max_new_tokens=6, do_sample=False))
    assert not torch.equal(adapted, plain)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["tnl", "delta", "kda"])
def test_the_compiled_step_runs_on_a_gpu(family):
    model, ids = small_model(*MODELS[family], device=DEVICE), torch.randint(384, (2, 20), device=DEVICE)
    assert torch.equal(model.generate(ids, **STATIC), model.generate(ids, max_new_tokens=6, do_sample=False))
