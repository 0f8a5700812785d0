"""Model presets outside a training run, for benchmarks and as the baseline that a run's settings are compared with."""

import os
from dataclasses import asdict
from typing import Any

from .catalogue import preset_names
from .load import compose
from .schema import Config


def preset_config(name: str, *overrides: str, ranks: int | None = None) -> Config:
    """Returns a preset's config, with settings that suit every preset and a vocabulary that needs no tokenizer."""
    vocabulary = 384 if name.endswith("_tiny") else 64_000
    ranks = ranks or int(os.environ.get("WORLD_SIZE", 1))
    fixed = [f"model.vocab_size={vocabulary}", "data.reset_documents=false", f"train.batch_size={ranks}"]
    return compose([f"model={name}", *fixed, *overrides], ranks=ranks)


def preset_defaults(name: str) -> dict[str, Any]:
    """Returns the default settings of a model preset, or the schema's defaults if `name` is not one."""
    defaults = asdict(Config())
    if name in preset_names()["model"]:
        defaults["model"] = asdict(preset_config(name, "model.vocab_size=null").model)
    return defaults
