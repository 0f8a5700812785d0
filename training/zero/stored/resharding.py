"""Loads a checkpoint that was cut between the ranks in another way. Each rank reads only what it will hold."""

from typing import Any

import torch
from torch import Tensor

from ..shares import Share, shares_of
from .saved_shares import WEIGHTS, SavedShares


@torch.no_grad()
def load_resharded(engine: Any, saved: SavedShares) -> None:
    """Gives an engine the weights, the buffers and the optimizer's state. All ranks call it together."""
    optimizer = engine.optimizer
    rank = optimizer.dp_process_group.rank()
    shares = shares_of(engine)
    for share in shares:
        names = [engine.param_names[weight] for weight in share.weights]
        share.flat.copy_(_read(saved, share, names, WEIGHTS, rank))
        optimizer.optimizer.state[share.flat] = {
            key: value.to(share.flat.device, copy=True) if key == "step" else _read(saved, share, names, key, rank)
            for key, value in saved.state(names[0]).items()
        }
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        if not tensor.requires_grad:  # the optimizer has no copy of these
            tensor.copy_(saved.model["module"][name])

    if engine.zero_optimization_stage() < 3:
        optimizer.update_lp_params()
        optimizer._relink_hp_params_optimizer_state()  # for DeepSpeed's `safe_get_full_optimizer_state`
        return
    optimizer.checkpoint_event_prologue()  # drops all that is gathered
    for passes_share, share in zip(optimizer.fp16_partitioned_groups_flat, shares):
        passes_share.copy_(share.flat)
    optimizer.checkpoint_event_epilogue()


def _read(saved: SavedShares, share: Share, names: list[str], key: str, rank: int) -> Tensor:
    flat = torch.zeros_like(share.flat)
    for index, name in enumerate(names):
        part = share.sharding.part(rank, index)
        flat[share.sharding.place(rank, index, part)] = saved.read(name, key, part)
    return flat
