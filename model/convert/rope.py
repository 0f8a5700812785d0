"""Translates between the `model.rope_*` keys and the `rope_parameters` of a transformers config."""

from typing import Any

from ..architecture import Architecture
from ..parts.rotary import LLAMA3_TURNS, YARN_TURNS

# Our YaRN has these settings at transformers' defaults. A config may also leave them out, or set them to None.
YARN_DEFAULTS = {
    "beta_fast": YARN_TURNS[0], "beta_slow": YARN_TURNS[1], "truncate": True, "attention_factor": None, "mscale": None,
    "mscale_all_dim": None,
}  # fmt: skip
LLAMA3_SETTINGS = {"high_freq_factor": float(LLAMA3_TURNS[0]), "low_freq_factor": float(LLAMA3_TURNS[1])}
STRETCHES: dict[str, tuple[str, dict[str, Any]]] = {
    "yarn": ("YaRN", YARN_DEFAULTS),
    "llama3": ("Llama 3's scaling", LLAMA3_SETTINGS),
}


def rope_settings(architecture: Architecture, **more_parameters: Any) -> dict[str, Any]:
    """Returns the keywords of a transformers config that describe the rotary embeddings."""
    plain = {"rope_type": "default", "rope_theta": architecture.rope_base, **more_parameters}
    factor, length = architecture.rope_factor, architecture.rope_original_length
    if factor == 1 or length is None:
        return {"rope_parameters": plain}
    stretch = {"rope_type": architecture.rope_stretch, "factor": factor, "original_max_position_embeddings": length}
    if architecture.rope_stretch == "llama3":
        stretch |= LLAMA3_SETTINGS
    return {"rope_parameters": plain | stretch, "max_position_embeddings": round(factor * length)}


def rope_options(title: str, theirs: Any) -> dict[str, Any]:
    """Returns our keys for the config of the class `title`, or raises a `ValueError` if they cannot express it."""
    rope = theirs.rope_parameters
    options = {"rope_base": float(rope["rope_theta"])}
    if rope["rope_type"] == "default":
        return options
    if rope["rope_type"] not in STRETCHES:
        raise ValueError(f"our {title} has rope_type=default, yarn or llama3, and this one has {rope['rope_type']}")
    stretch, settings = STRETCHES[rope["rope_type"]]
    for name, default in settings.items():
        if rope.get(name) not in (None, default):
            raise ValueError(f"our {title} has {stretch} with {name}={default}, and this one has {rope[name]}")
    length = rope["original_max_position_embeddings"]
    factor = rope["factor"] or theirs.max_position_embeddings / length
    return options | {"rope_factor": float(factor), "rope_original_length": length, "rope_stretch": rope["rope_type"]}
