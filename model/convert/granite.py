"""Maps models of Mamba-2 layers to transformers' Granite 4.0, with a GLU after each layer and no experts."""

from typing import Any

import torch
from torch import Tensor
from transformers import GraniteMoeHybridConfig

from ..architecture import Architecture
from ..mixers.mamba2 import EXPANSION, Mamba2
from ..parts.gated_state import TAPS
from .foreign import LINEAR, ForeignModel, block_options, own_layer_types, require, shared_options, stated_size
from .links import Link, conv1d_taps, conv1d_weight, renamed

FIXED = {
    "hidden_act": "silu",
    "num_local_experts": 0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "mamba_n_groups": 1,
    "mamba_d_conv": TAPS,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
}
MAMBA_LAYER_TYPES = {"mamba", LINEAR}  # transformers has used both names.


class Granite(ForeignModel):
    title = "Granite 4.0"
    class_name = "GraniteMoeHybridForCausalLM"
    model_types = ("granitemoehybrid",)
    mixers = ("mamba2",)

    def obstacles(self, architecture: Architecture) -> list[str]:
        width = Mamba2.heads_of(architecture).widths[2]
        if width % architecture.hidden_size == 0:
            return []
        return [f"model.state_heads times model.state_value_size, {width}, must be a multiple of model.hidden_size"]

    def config(self, architecture: Architecture) -> GraniteMoeHybridConfig:
        heads = Mamba2.heads_of(architecture)
        return GraniteMoeHybridConfig(
            **shared_options(architecture),
            **FIXED,
            shared_intermediate_size=architecture.intermediate_size,
            num_experts_per_tok=0,
            position_embedding_type="nope",
            mamba_n_heads=heads.value_heads,
            mamba_d_head=heads.value_size,
            mamba_d_state=heads.key_size,
            mamba_expand=heads.widths[2] // architecture.hidden_size,
        )

    def stored_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """Gives the layers the names that they have in Granite's releases. llama.cpp's converter knows only those."""
        return {
            "layer_types": ["mamba" if kind in MAMBA_LAYER_TYPES else "attention" for kind in config["layer_types"]]
        }

    def architecture(self, config: dict[str, Any]) -> Architecture:
        theirs = GraniteMoeHybridConfig.from_dict(config)
        if not set(own_layer_types(theirs)) <= MAMBA_LAYER_TYPES:
            raise ValueError(f"our {self.title} has only Mamba-2 layers, and this one has attention too")
        found = theirs.to_dict() | {"time_step_limit": list(getattr(theirs, "time_step_limit", None) or [0, torch.inf])}
        require(self.title, found=found, needed=FIXED | {"time_step_limit": [0, torch.inf]})
        width, heads = theirs.hidden_size, theirs.num_attention_heads
        return Architecture(
            **block_options(theirs),
            intermediate_size=theirs.shared_intermediate_size,
            mixers=["mamba2"],
            state_heads=None if theirs.mamba_n_heads == EXPANSION * heads else theirs.mamba_n_heads,
            state_key_size=stated_size(theirs.mamba_d_state, width, heads),
            state_value_size=stated_size(theirs.mamba_d_head, width, heads),
        )

    def block_links(self, architecture: Architecture, mixer: str) -> list[Link]:
        """Links a Mamba-2 block. Granite's `in_proj` stacks the gate, v, k, q and the controls, in that order."""
        heads = Mamba2.heads_of(architecture)

        def as_theirs(qkv: Tensor) -> Tensor:
            return torch.cat(qkv.split(heads.widths)[::-1])

        def as_ours(vkq: Tensor) -> Tensor:
            return torch.cat(vkq.split(heads.widths[::-1])[::-1])

        def split(projection: Tensor) -> list[Tensor]:
            gate, vkq, controls = projection.split([heads.widths[2], sum(heads.widths), heads.value_heads])
            return [gate, as_ours(vkq), controls]

        return [
            Link(
                ["mixer.gate.weight", "mixer.qkv.weight", "mixer.controls.weight"],
                ["mamba.in_proj.weight"],
                to_theirs=lambda gate, qkv, controls: [torch.cat([gate, as_theirs(qkv), controls])],
                to_ours=split,
            ),
            Link(
                ["mixer.taps", "mixer.conv_bias"],
                ["mamba.conv1d.weight", "mamba.conv1d.bias"],
                to_theirs=lambda taps, bias: [as_theirs(conv1d_weight(taps)), as_theirs(bias)],
                to_ours=lambda weight, bias: [conv1d_taps(as_ours(weight)), as_ours(bias)],
            ),
            renamed("mixer.log_rate", "mamba.A_log"),
            renamed("mixer.step_bias", "mamba.dt_bias"),
            renamed("mixer.skip", "mamba.D"),
            renamed("mixer.norm.weight", "mamba.norm.weight"),
            renamed("mixer.out.weight", "mamba.out_proj.weight"),
            renamed("mlp.up.weight", "shared_mlp.input_linear.weight"),
            renamed("mlp.down.weight", "shared_mlp.output_linear.weight"),
        ]
