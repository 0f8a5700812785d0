"""Maps the released TransNormerLLM to tnl's layout. It follows public copies of that model's code."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..architecture import Architecture
from ..mixers.linear import lrpe_angles
from .sources import Shapes, Source, stacked

MODEL_TYPE = "transnormer"
SIZES = {  # ours, and theirs
    "vocab_size": "vocab_size",
    "hidden_size": "decoder_embed_dim",
    "num_hidden_layers": "decoder_layers",
    "num_attention_heads": "decoder_attention_heads",
    "intermediate_size": "glu_dim",
}
GATE_RANK = 16  # if the config names none
# Our weight in a block, and those of theirs that it stacks.
BLOCK_WEIGHTS = {
    "mixer.qkv.weight": ["token_mixer.qkv_proj.weight"],
    "mixer.gate_down.weight": ["token_mixer.output_gate.0.weight"],
    "mixer.gate_up.weight": ["token_mixer.output_gate.1.weight"],
    "mixer.out.weight": ["token_mixer.out_proj.weight"],
    "mlp.up.weight": ["channel_mixer.l1.weight", "channel_mixer.l2.weight"],
    "mlp.down.weight": ["channel_mixer.l3.weight"],
}
QKVU = "token_mixer.qkvu_proj.weight"
QKVU_HALVES = {"mixer.qk.weight": 0, "mixer.vu.weight": 1}
LRPE_OFFSET = "mixer.lrpe.relative_offset"
THETA = "token_mixer.lrpe.theta"


def transnormer_architecture(config: dict[str, Any], names: Collection[str]) -> Architecture:
    """Reads their `config.json` and their tensors' names, which alone tell the two released blocks apart."""
    for key in SIZES.values():
        if type(config.get(key)) is not int:
            raise ValueError(f"its config.json needs a whole number for {key}, and has {config.get(key)!r}")
    sizes = {ours: config[theirs] for ours, theirs in SIZES.items()}
    if sizes["intermediate_size"] == -1:  # their word for the model's own width
        sizes["intermediate_size"] = sizes["hidden_size"]
    _check_block(config, width=sizes["hidden_size"])
    has_qkvu = any(name.endswith(QKVU) for name in names)
    lrpe_layers = _lrpe_layers(config, layers=sizes["num_hidden_layers"])
    return Architecture(
        **sizes,
        mixers=["qkvu" if has_qkvu else "linear"],
        gate_rank=None if has_qkvu else config.get("gate_dim", GATE_RANK),
        lrpe_layers=lrpe_layers,
        learn_lrpe=bool(lrpe_layers),  # their angles are a parameter
        scale_embedding=not config.get("no_scale_embedding", False),
        tie_word_embeddings=config.get("tie_word_embeddings", True),
        initializer_range=config.get("init_std", Architecture.initializer_range),
    )


def transnormer_sources(shapes: Shapes, heads: int) -> dict[str, Source]:
    """Returns where their files hold each of our tensors."""
    return {name: _source(name, shape, heads) for name, shape in shapes.items()}


def _check_block(config: dict[str, Any], width: int) -> None:
    """Refuses what their code can be set to, and ours cannot compute. The first value of each key is its default."""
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


def _source(name: str, shape: tuple[int, ...], heads: int) -> Source:
    if not name.startswith("model.layers."):  # the embedding and the head
        return stacked({name: shape})
    _, _, layer, inner = name.split(".", 3)
    block = f"model.layers.{layer}."
    if inner == LRPE_OFFSET:
        return Source({block + THETA: (heads, 1, shape[0] // heads)}, _relative_offset)
    rows, columns = shape
    if inner in QKVU_HALVES:
        return Source({block + QKVU: (2 * rows, columns)}, lambda qkvu: qkvu.chunk(2)[QKVU_HALVES[inner]].clone())
    parts = BLOCK_WEIGHTS[inner]
    return stacked({block + part: (rows // len(parts), columns) for part in parts})


def _relative_offset(theta: Tensor) -> Tensor:
    """Returns the offset for which our `angles * (1 + offset)` equals their stored angles."""
    first_values = torch.tensor(lrpe_angles(theta.numel()), dtype=torch.float64, device=theta.device)
    return (theta.flatten().double() / first_values - 1).float()
