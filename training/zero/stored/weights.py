"""A checkpoint's fp32 weights, put together on a CPU from any ZeRO stage and any number of ranks.

DeepSpeed's `zero_to_fp32` reads neither stage 0 nor stage 1 with bf16 weights and fp32 gradients.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import RunError
from ..library import choose_accelerator
from .saved_shares import WEIGHTS, SavedShares, read_model_file


def read_master_weights(folder: Path, names: Collection[str], stage: int) -> dict[str, Tensor]:
    """The optimizer's weights by parameter name, from the files `names`. A tied one has its first name alone."""
    choose_accelerator(torch.device("cuda" if torch.cuda.is_available() else "cpu"))  # unpickling imports DeepSpeed
    if stage == 0:
        return _unsharded(read_model_file(folder, names))
    saved = SavedShares(folder, names, stage)
    return {name: saved.read(name, WEIGHTS, range(shape.numel())).view(shape) for name, shape in saved.shapes.items()}


def _unsharded(model: dict[str, Any]) -> dict[str, Tensor]:
    """Stage 0 keeps bf16 weights' masters in order but without names. Each is found by what it rounds to."""
    masters = [x.detach() for group in (model.get("optimizer") or {}).get("fp32_groups", []) for x in group]
    weights = {}
    seen = set()
    for name, weight in model["module"].items():
        if weight.data_ptr() in seen:  # tied
            continue
        seen.add(weight.data_ptr())
        if weight.dtype == torch.bfloat16:
            found = next(
                (i for i, x in enumerate(masters) if x.shape == weight.shape and x.bfloat16().equal(weight)), None
            )
            if found is None:
                raise RunError(f"The checkpoint has no finite fp32 copy of {name}. Choose an earlier one with step=N.")
            weight = masters.pop(found)
        weights[name] = weight.clone()
    return weights
