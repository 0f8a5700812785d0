"""Maps models of Gated DeltaNet and softmax layers to transformers' Qwen3.5."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, Qwen3_5TextConfig

from ..architecture import Architecture
from ..mixers.delta import GatedDeltaNet
from ..parts.gated_state import TAPS
from ..parts.rotary import head_size, rotary_size
from .foreign import (
    LINEAR,
    SOFTMAX,
    ForeignModel,
    block_options,
    own_layer_types,
    require,
    shared_options,
    softmax_interval,
    stated_size,
)
from .links import SWIGLU_LINKS, Link, conv1d_taps, conv1d_weight, halves, renamed
from .rope import rope_options, rope_settings

MIXERS = {LINEAR: "delta", SOFTMAX: "softmax"}
OTHER_PARTS = ("model.visual.", "mtp.")  # Releases also have a vision tower and a multi-token prediction head.


class Qwen35(ForeignModel):
    title = "Qwen3.5"
    class_name = "Qwen3_5ForCausalLM"
    config_class: ClassVar[Any] = Qwen3_5TextConfig
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5")
    mixers = ("delta", "softmax")

    def obstacles(self, architecture: Architecture) -> list[str]:
        if "softmax" not in architecture.layer_mixers:
            return []
        found = [f"model.{key} must be true" for key in ("qk_norm", "softmax_gate") if not getattr(architecture, key)]
        if architecture.window is not None:
            found.append(f"that class has no window, so max_length must be at most model.window={architecture.window}")
        if architecture.rotary_fraction == 0:
            found.append("model.rotary_fraction must be above 0")
        return found

    def config(self, architecture: Architecture) -> PreTrainedConfig:
        heads = GatedDeltaNet.heads_of(architecture)
        pairs = rotary_size(architecture) // 2
        rope = {
            "partial_rotary_factor": architecture.rotary_fraction,
            "mrope_interleaved": True,
            "mrope_section": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3],  # For text, any split is the same.
        }
        config = self.config_class(
            **shared_options(architecture),
            **self.their_feed_forward(architecture),
            head_dim=head_size(architecture),
            partial_rotary_factor=architecture.rotary_fraction,
            **rope_settings(architecture, **rope),
            linear_conv_kernel_dim=TAPS,
            linear_num_value_heads=heads.value_heads,
            linear_num_key_heads=heads.key_heads,
            linear_key_head_dim=heads.key_size,
            linear_value_head_dim=heads.value_size,
        )
        if (interval := softmax_interval(config.layer_types)) is not None:
            config.full_attention_interval = interval  # SGLang and llama.cpp read this instead of `layer_types`.
        return config

    def add_unused_parts(self, model: Any) -> None:
        """Adds a multi-token head of zeros, since llama.cpp's converter insists on one. Only speculation reads it."""
        body, d = model.model, model.config.hidden_size
        parts = dict.fromkeys(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), body.norm)
        parts["layers"] = nn.ModuleList([body.layers[model.config.layer_types.index(SOFTMAX)]])
        parts["fc"] = nn.Linear(2 * d, d, bias=False, dtype=model.dtype)
        model.mtp = nn.ModuleDict({name: copy.deepcopy(part) for name, part in parts.items()})
        for weight in model.mtp.parameters():
            weight.data.zero_()
        model.config.mtp_num_hidden_layers = 1

    def architecture(self, config: dict[str, Any]) -> Architecture:
        tied = {key: config[key] for key in config.keys() & {"tie_word_embeddings"}}  # This overrides `text_config`.
        theirs = self.config_class.from_dict(config.get("text_config", config) | tied)
        rope = theirs.rope_parameters
        fixed = {"hidden_act": "silu", "attention_bias": False, "linear_conv_kernel_dim": TAPS}
        require(self.title, found=theirs.to_dict(), needed=fixed)
        width, heads, state_heads = theirs.hidden_size, theirs.num_attention_heads, theirs.linear_num_value_heads
        if theirs.num_key_value_heads < 1 or heads % theirs.num_key_value_heads:
            raise ValueError(f"its num_key_value_heads={theirs.num_key_value_heads} must divide its {heads} heads")
        layers = own_layer_types(theirs)
        if unknown := set(layers) - MIXERS.keys():
            raise ValueError(f"our {self.title} has no layers of the type {min(unknown)}")
        pattern = layers[: softmax_interval(layers)] if SOFTMAX in layers else [LINEAR]
        softmax: dict[str, Any] = {
            "softmax_head_size": stated_size(theirs.head_dim, width, heads),
            "queries_per_key": heads // theirs.num_key_value_heads,
            "qk_norm": True,
            "softmax_gate": True,
            **rope_options(self.title, theirs),
            "rotary_fraction": float(rope.get("partial_rotary_factor", 1)),
        }
        return Architecture(
            **block_options(theirs),
            **(softmax if SOFTMAX in layers else {}),
            **self.our_feed_forward(theirs, len(layers)),
            mixers=[MIXERS[kind] for kind in pattern],
            state_heads=None if state_heads == heads else state_heads,
            state_key_heads=None if theirs.linear_num_key_heads == state_heads else theirs.linear_num_key_heads,
            state_key_size=stated_size(theirs.linear_key_head_dim, width, heads),
            state_value_size=stated_size(theirs.linear_value_head_dim, width, heads),
        )

    def text_name(self, stored: str) -> str | None:
        return None if stored.startswith(OTHER_PARTS) else stored.replace("model.language_model.", "model.")

    def norm_link(self, ours: str, theirs: str) -> Link:
        """Links a norm. Qwen stores `weight - 1`, which stays in fp32 since bf16 would round a small weight badly."""
        return Link([ours], [theirs], to_theirs=lambda x: [x.float() - 1], to_ours=lambda x: [x.float() + 1])

    def block_links(self, architecture: Architecture, mixer: str) -> list[Link]:
        of_mixer = _delta_links() if mixer == "delta" else _softmax_links(architecture)
        return [*of_mixer, *self.feed_forward_links(architecture)]

    def their_feed_forward(self, architecture: Architecture) -> dict[str, Any]:
        """Returns the config's settings of the feed-forward layers, beyond `shared_options`."""
        return {}

    def our_feed_forward(self, theirs: PreTrainedConfig, layers: int) -> dict[str, Any]:
        """Returns our options of the feed-forward layers."""
        return {"intermediate_size": theirs.intermediate_size}

    def feed_forward_links(self, architecture: Architecture) -> list[Link]:
        return SWIGLU_LINKS


def _delta_links() -> list[Link]:
    return [
        renamed("mixer.qkv.weight", "linear_attn.in_proj_qkv.weight"),
        renamed("mixer.gate.weight", "linear_attn.in_proj_z.weight"),
        halves("mixer.controls.weight", "linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight"),
        Link(["mixer.taps"], ["linear_attn.conv1d.weight"], lambda x: [conv1d_weight(x)], lambda x: [conv1d_taps(x)]),
        renamed("mixer.log_rate", "linear_attn.A_log"),
        renamed("mixer.step_bias", "linear_attn.dt_bias"),
        renamed("mixer.norm.weight", "linear_attn.norm.weight"),
        renamed("mixer.out.weight", "linear_attn.out_proj.weight"),
    ]


def _softmax_links(architecture: Architecture) -> list[Link]:
    """Links a softmax layer. Qwen's `q_proj` has the rows of each head's query, and then those of its gate."""
    size = head_size(architecture)

    def to_theirs(qkv: Tensor, gate: Tensor) -> list[Tensor]:
        q, kv = qkv.tensor_split([len(gate)])
        by_heads = torch.cat([x.unflatten(0, (-1, size)) for x in (q, gate)], 1)
        return [by_heads.flatten(0, 1), *kv.chunk(2)]

    def to_ours(q_and_gate: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        q, gate = (x.flatten(0, 1) for x in q_and_gate.unflatten(0, (-1, 2 * size)).chunk(2, 1))
        return [torch.cat([q, k, v]), gate]

    projections = [f"self_attn.{part}_proj.weight" for part in "qkv"]
    norms = [f"self_attn.{part}_norm.weight" for part in "qk"]
    return [
        Link(["mixer.qkv.weight", "mixer.gate.weight"], projections, to_theirs, to_ours),
        Link(["mixer.gain_offset"], norms, to_theirs=Tensor.unbind, to_ours=lambda *both: [torch.stack(both)]),
        renamed("mixer.out.weight", "self_attn.o_proj.weight"),
    ]
