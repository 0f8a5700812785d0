"""Maps the released TransNormerLLM to tnl's layout. It follows public copies of that model's code."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..architecture import Architecture
from ..mixers.linear import lrpe_angles
from .links import EMBEDDING, HEAD, Link, halves, renamed

MODEL_TYPE = "transnormer"
SIZES = {  # This maps our config's keys to theirs.
    "vocab_size": "vocab_size",
    "hidden_size": "decoder_embed_dim",
    "num_hidden_layers": "decoder_layers",
    "num_attention_heads": "decoder_attention_heads",
    "intermediate_size": "glu_dim",
}
GATE_RANK = 16  # Their code uses this if the config has no gate_dim.
QKVU = "token_mixer.qkvu_proj.weight"
LRPE_OFFSET = "mixer.lrpe.relative_offset"
BLOCK_LINKS = [  # A block has either the first three or the fourth.
    renamed("mixer.qkv.weight", "token_mixer.qkv_proj.weight"),
    renamed("mixer.gate_down.weight", "token_mixer.output_gate.0.weight"),
    renamed("mixer.gate_up.weight", "token_mixer.output_gate.1.weight"),
    Link(
        ["mixer.qk.weight", "mixer.vu.weight"],
        [QKVU],
        to_theirs=lambda *both: [torch.cat(both)],
        to_ours=lambda qkvu: [half.clone() for half in qkvu.chunk(2)],
    ),
    renamed("mixer.out.weight", "token_mixer.out_proj.weight"),
    halves("mlp.up.weight", "channel_mixer.l1.weight", "channel_mixer.l2.weight"),
    renamed("mlp.down.weight", "channel_mixer.l3.weight"),
]


def transnormer_architecture(config: dict[str, Any], names: Collection[str]) -> Architecture:
    """Returns our architecture for a released config. Only the tensors' `names` tell its two kinds of block apart."""
    for key in SIZES.values():
        if type(config.get(key)) is not int:
            raise ValueError(f"its config.json needs a whole number for {key}, and has {config.get(key)!r}")
    sizes = {ours: config[theirs] for ours, theirs in SIZES.items()}
    if sizes["intermediate_size"] == -1:  # In their config, -1 stands for the hidden size.
        sizes["intermediate_size"] = sizes["hidden_size"]
    _check_block(config, width=sizes["hidden_size"])
    has_qkvu = any(name.endswith(QKVU) for name in names)
    lrpe_layers = _lrpe_layers(config, layers=sizes["num_hidden_layers"])
    return Architecture(
        **sizes,
        mixers=["qkvu" if has_qkvu else "linear"],
        gate_rank=None if has_qkvu else config.get("gate_dim", GATE_RANK),
        lrpe_layers=lrpe_layers,
        learn_lrpe=bool(lrpe_layers),  # Their angles are always trainable.
        scale_embedding=not config.get("no_scale_embedding", False),
        tie_word_embeddings=config.get("tie_word_embeddings", True),
        initializer_range=config.get("init_std", Architecture.initializer_range),
    )


def transnormer_links(architecture: Architecture, names: Collection[str]) -> list[Link]:
    """Returns the links of a model whose tensors have these `names` in our layout."""
    block = [*BLOCK_LINKS, _lrpe_link(architecture.num_attention_heads)]
    links = [renamed(name, name) for name in (EMBEDDING, HEAD)]
    links += [link.within(f"model.layers.{n}.") for n in range(architecture.num_hidden_layers) for link in block]
    return [link for link in links if link.ours[0] in names]


def _check_block(config: dict[str, Any], width: int) -> None:
    """Refuses settings that our block cannot compute. The first value listed for each key is its default."""
    understood: dict[str, list[Any]] = {
        "norm_type": ["simplermsnorm"],
        "linear_act_fun": ["silu", "swish"],
        "bias": [False],
        "hidden_dim": [width],
    }
    for key, values in understood.items():
        if config.get(key, values[0]) not in values:
            raise ValueError(f"tnl's TransNormerLLM has {key}={values[0]}, and this one has {config[key]}")


def _lrpe_layers(config: dict[str, Any], layers: int) -> list[int]:
    switches = config.get("linear_use_lrpe_list") or [config.get("linear_use_lrpe", False)] * layers
    if not isinstance(switches, list) or len(switches) < layers:
        raise ValueError(f"its linear_use_lrpe_list must have an entry for each of its {layers} layers")
    return [layer for layer in range(layers) if switches[layer]]


def _lrpe_link(heads: int) -> Link:
    """Links our learned offsets to their rotation angles, which equal `initial angles * (1 + offset)`."""

    def initial(x: Tensor) -> Tensor:
        return torch.tensor(lrpe_angles(x.numel()), dtype=torch.float64, device=x.device)

    return Link(
        [LRPE_OFFSET],
        ["token_mixer.lrpe.theta"],
        to_theirs=lambda offset: [(initial(offset) * (1 + offset)).view(heads, 1, -1)],
        to_ours=lambda theta: [(theta.flatten().double() / initial(theta) - 1).float()],
    )
