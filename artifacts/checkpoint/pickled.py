"""Reads checkpoint formats 1 to 3, which are DeepSpeed's pickles, without running code from them.

Both readers here have the methods of `TensorReader`.
"""

import math
import pickle
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...common.errors import RunError
from ...common.sharding import Sharding
from .tensors import OptimizerState

# The pickles hold instances of these classes, which nothing here reads. An inert class takes the place of each.
DEEPSPEED_CLASSES = (
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
RANK = re.compile(r"pp_rank_(\d+)_")


class _Inert:
    def __init__(self, *_: Any) -> None:
        pass


class UnshardedReader:
    """Reads a checkpoint of ZeRO stage 0, which identifies the fp32 weights and the moments by position alone.

    Args:
        groups: the weights' names in each of the optimizer's groups, in the model's order. Without them the optimizer's
            state cannot be read, and each fp32 weight is identified by the bf16 weight that it rounds to.
    """

    def __init__(self, locate: Callable[[str], Path], groups: list[list[str]] | None) -> None:
        model = _unpickle(locate("mp_rank_00_model_states.pt"))
        first_names = {x.data_ptr(): name for name, x in reversed(model["module"].items())}  # Tied weights count once.
        self._weights = {name: x for name, x in model["module"].items() if first_names[x.data_ptr()] == name}
        self.shapes = {name: tuple(x.shape) for name, x in self._weights.items()}
        optimizer = model["optimizer"].get("optimizer_state_dict", model["optimizer"])
        masters = [x.detach() for group in model["optimizer"].get("fp32_groups", []) for x in group]
        order = []
        for names, group in zip(groups or [], optimizer["param_groups"]):
            is_muons = group.get("muon") or group.get("use_muon")  # Muon's groups had the largest matrix first.
            order += sorted(names, key=self.shapes.__getitem__, reverse=True) if is_muons else names
        self._states = {name: optimizer["state"].get(position, {}) for position, name in enumerate(order)}
        self._weights |= dict(zip(order, masters)) if groups else self._matched_by_rounding(masters)

    def weights(self, name: str, values: range) -> Tensor:
        return self._weights[name].flatten()[values.start : values.stop].clone()

    def optimizer_state(self, name: str, values: range) -> OptimizerState:
        state = self._states[name]
        return {key: x if key == "step" else x.flatten()[values.start : values.stop] for key, x in state.items()}

    def _matched_by_rounding(self, masters: list[Tensor]) -> dict[str, Tensor]:
        found = {}
        for name, weight in self._weights.items():
            if weight.dtype == torch.bfloat16:
                position = next((i for i, x in enumerate(masters) if x.bfloat16().equal(weight)), None)
                if position is not None:
                    found[name] = masters.pop(position)
        if masters:
            raise RunError("Some of the checkpoint's weights are not finite. Choose an earlier one with step=N.")
        return found


class ShardedReader:
    """Reads a checkpoint of ZeRO stages 1 to 3, in which each rank has one flat partition of each optimizer group."""

    def __init__(self, locate: Callable[[str], Path], files: Collection[str], stage: int) -> None:
        self._locate = locate
        self._stage = stage
        self._model_files = _by_rank(files, "model_states.pt")
        self._optimizer_files = _by_rank(files, "optim_states.pt")
        self._opened: dict[str, dict[str, Any]] = {}
        model = self._open(self._model_files[0])
        groups = model["param_shapes"]
        self._places = {name: (g, index) for g, group in enumerate(groups) for index, name in enumerate(group)}
        self._shardings = [
            Sharding([math.prod(shape) for shape in group.values()], len(self._optimizer_files), stage == 3)
            for group in groups
        ]
        # Below stage 3, the frozen weights are stored whole, as the buffers are.
        whole = model["buffer_names"] if stage == 3 else model["module"].keys() - model["shared_params"].keys()
        unsharded = {name: x.shape for name, x in model["module"].items() if name in whole}
        self._frozen = model.get("frozen_param_shapes") or {}
        self.shapes = {name: tuple(x) for shapes in (*groups, unsharded, self._frozen) for name, x in shapes.items()}

    def weights(self, name: str, values: range) -> Tensor:
        if name in self._places:
            key = "fp32_flat_groups" if self._stage == 3 else "single_partition_of_fp32_groups"
            return self._gather(name, values, lambda rank, group: self._of_rank(rank)[key][group].detach())
        if name in self._frozen:
            parts = [self._open(file)["frozen_param_fragments"][name].flatten() for file in self._model_files]
        else:
            parts = [self._open(self._model_files[0])["module"][name].flatten()]
        return torch.cat(parts)[values.start : values.stop]

    def optimizer_state(self, name: str, values: range) -> OptimizerState:
        state = self._optimizer(rank=0)["state"].get(self._places[name][0], {})
        moments = {
            key: self._gather(name, values, lambda rank, group, key=key: self._moment(rank, group, key))
            for key in state.keys() - {"step"}
        }
        return state | moments

    def _gather(self, name: str, values: range, partition: Callable[..., Tensor]) -> Tensor:
        group, index = self._places[name]
        places = [self._shardings[group].place(rank, index, values) for rank in range(len(self._optimizer_files))]
        parts = [partition(rank, group)[place] for rank, place in enumerate(places) if place.stop > place.start]
        return torch.cat([torch.empty(0), *parts]).float()

    def _moment(self, rank: int, group: int, key: str) -> Tensor:
        optimizer = self._optimizer(rank)
        flat = optimizer["state"][group][key]
        is_deepspeeds_muon = key == "momentum_buffer" and "use_muon" in optimizer["param_groups"][0]
        if is_deepspeeds_muon and self._stage < 3 and "zero_stage" in self._of_rank(rank):
            # In format 2, a rank kept the whole momentum of every matrix of which it held a part.
            sharding = self._shardings[group]
            parts = (sharding.part(rank, index) for index in range(len(sharding.sizes)))
            return flat[next(filter(None, parts)).start :]
        return flat

    def _optimizer(self, rank: int) -> dict[str, Any]:
        return self._of_rank(rank)["optimizer_state_dict" if self._stage == 3 else "base_optimizer_state"]

    def _of_rank(self, rank: int) -> dict[str, Any]:
        return self._open(self._optimizer_files[rank])["optimizer_state_dict"]

    def _open(self, file: str) -> dict[str, Any]:
        if file not in self._opened:
            self._opened[file] = _unpickle(self._locate(file))
        return self._opened[file]


def _by_rank(files: Collection[str], ending: str) -> list[str]:
    return sorted((name for name in files if name.endswith(ending)), key=lambda name: [*map(int, RANK.findall(name))])


def _unpickle(path: Path) -> dict[str, Any]:
    """Memory-maps a file of `torch.save`, and admits only tensors, plain data and the inert classes."""
    try:
        with torch.serialization.safe_globals([(_Inert, name) for name in DEEPSPEED_CLASSES]):
            return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError:  # PyTorch's own message would advise running the file's code.
        raise RunError(
            f"{path} holds more than tensors and plain data, so tnl did not write it. Loading it could run code. "
            "Get the run from a source that you trust."
        ) from None
