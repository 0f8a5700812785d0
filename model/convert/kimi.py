"""Maps models whose KDA layers have gates of low rank and an unbounded decay to Kimi Linear."""

import re
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from ..architecture import Architecture
from ..mixers.kda import KimiDeltaAttention
from ..parts.gated_state import TAPS
from .experts import router_links, separate_expert_links, shared_expert_links
from .foreign import LINEAR, SOFTMAX
from .kda import KdaLayout
from .links import Link, renamed

EXPERTS = "block_sparse_moe"


class StoredKimiConfig(PreTrainedConfig):
    model_type = "kimi_linear"


class KimiLinear(KdaLayout):
    title = "Kimi Linear"
    class_name = "KimiLinearForCausalLM"
    model_types = (StoredKimiConfig.model_type,)
    attention = "self_attn"
    of_mla = {"softmax_gate": False, "rotary_fraction": 0}

    def is_for(self, architecture: Architecture) -> bool:
        return super().is_for(architecture) and architecture.kda_rank is not None

    def obstacles(self, architecture: Architecture) -> list[str]:
        K = KimiDeltaAttention.heads_of(architecture).key_size
        found = [] if architecture.kda_floor is None else ["model.kda_floor must be null"]
        if architecture.kda_rank != K:
            found.append(f"model.kda_rank must be {K}")
        return found + super().obstacles(architecture)

    def config(self, architecture: Architecture) -> StoredKimiConfig:
        settings = self.settings(architecture)
        numbered = list(enumerate(settings["layer_types"], start=1))
        linear = {
            "num_heads": KimiDeltaAttention.heads_of(architecture).value_heads,
            "head_dim": settings["head_dim"],
            "short_conv_kernel_size": TAPS,
            "kda_layers": [n for n, kind in numbered if kind == LINEAR],
            "full_attn_layers": [n for n, kind in numbered if kind == SOFTMAX],
        }
        return StoredKimiConfig(
            **settings,
            architectures=[self.class_name],
            linear_attn_config=linear,
            mla_use_nope=True,
            moe_router_activation_func="sigmoid",  # llama.cpp needs it, also without experts.
        )

    def architecture(self, config: dict[str, Any]) -> Architecture:
        theirs = self.their_config(config)
        return replace(self.common_architecture(theirs), kda_floor=None, kda_rank=theirs.linear_head_dim)

    def text_name(self, stored: str) -> str:
        return re.sub(rf"\.{EXPERTS}\.(?=\w+_proj\.)", ".mlp.", stored)  # transformers saves dense layers under it too.

    def kda_links(self) -> list[Link]:
        names = {"decay": "f_a", "decay_up": "f_b", "gate": "g_a", "gate_up": "g_b"}
        return [
            Link(["log_rate"], ["A_log"], to_theirs=lambda x: [x.view(1, 1, -1, 1)], to_ours=lambda x: [x.flatten()]),
            *(renamed(f"{ours}.weight", f"{theirs}_proj.weight") for ours, theirs in names.items()),
        ]

    def expert_links(self, architecture: Architecture) -> list[Link]:
        return [
            *separate_expert_links(architecture, f"{EXPERTS}.experts", names=("w1", "w3", "w2")),
            *shared_expert_links(f"{EXPERTS}.shared_experts"),
            *router_links(architecture, f"{EXPERTS}.gate.weight", bias=f"{EXPERTS}.gate.e_score_correction_bias"),
        ]
