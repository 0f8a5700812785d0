"""The LLaMA presets as transformers' own `LlamaForCausalLM`."""

from torch import Tensor
from transformers import LlamaConfig

from .architecture import Architecture

# Our weight in a block, and those of LLaMA's that it stacks.
BLOCK_WEIGHTS = {
    "mixer_norm": ["input_layernorm"],
    "mixer.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "mixer.out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}
SHARED_OPTIONS = (
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "tie_word_embeddings",
    "initializer_range",
)  # fmt: skip


def is_llama(architecture: Architecture) -> bool:
    traits = (set(architecture.layer_mixers), architecture.norm, architecture.glu_activation)
    return traits == ({"softmax"}, "rms", "silu") and not architecture.scale_embedding


def llama_config(architecture: Architecture) -> LlamaConfig:
    return LlamaConfig(
        **{name: getattr(architecture, name) for name in SHARED_OPTIONS},
        rms_norm_eps=architecture.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": architecture.rope_base},
    )


def to_llama_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for name, weight in weights.items():
        names = _llama_names(name)
        converted |= {names[0]: weight} if len(names) == 1 else dict(zip(names, map(Tensor.clone, weight.chunk(len(names)))))
    return converted


def _llama_names(name: str) -> list[str]:
    if not name.startswith("model.layers."):
        return [name]
    _, _, layer, module = name.removesuffix(".weight").split(".", 3)
    return [f"model.layers.{layer}.{part}.weight" for part in BLOCK_WEIGHTS[module]]
