"""Reads any run of a parameter's values, or of its optimizer's state, from a checkpoint of stages 1 to 3."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import RunError
from ...sharded.muon import MOMENTUM
from ...sharded.sharding import Sharding

WEIGHTS = "weights"  # as a key beside those of the optimizer's state


class SavedShares:
    """The files `names` in a folder. Each is mapped when it is first needed, and only what is asked for is read."""

    def __init__(self, folder: Path, names: Collection[str], stage: int) -> None:
        self.model = read_model_file(folder, names)
        self._stage = stage
        self._paths = {int(match[1]): folder / name for name in names if (match := _OPTIMIZER_FILE.search(name))}
        self._files: dict[int, dict[str, Any]] = {}
        self.ranks = len(self._paths)
        groups = self.model["param_shapes"]
        self.shapes: dict[str, torch.Size] = {name: shape for group in groups for name, shape in group.items()}
        self._places = {name: (g, index) for g, group in enumerate(groups) for index, name in enumerate(group)}
        self._shardings = [
            Sharding([shape.numel() for shape in group.values()], self.ranks, each_parameter=stage == 3)
            for group in groups
        ]

    @property
    def has_deepspeeds_muon(self) -> bool:
        """Whether that optimizer wrote it, as in format version 2."""
        return "use_muon" in self._optimizer(rank=0)["param_groups"][0]

    def state(self, name: str) -> dict[str, Tensor]:
        """Rank 0's state for the group of a parameter, which has the keys and the counters of every rank's."""
        return self._optimizer(rank=0)["state"].get(self._places[name][0], {})

    def read(self, name: str, key: str, values: range) -> Tensor:
        """Those `values` of a flattened parameter's `WEIGHTS`, or of one tensor of its state."""
        group, index = self._places[name]
        places = [self._shardings[group].place(rank, index, values) for rank in range(self.ranks)]
        parts = [self._flat(rank, group, key)[place] for rank, place in enumerate(places) if place.stop > place.start]
        return torch.cat([torch.empty(0), *parts]).float()

    def _flat(self, rank: int, group: int, key: str) -> Tensor:
        file = self._file(rank)
        if key == WEIGHTS:
            return file["fp32_flat_groups" if self._stage == 3 else "single_partition_of_fp32_groups"][group].detach()
        flat = self._optimizer(rank)["state"][group][key]
        is_ordinary_zero = self._stage < 3 and "zero_stage" in file  # and not `BF16_Optimizer`
        if key == MOMENTUM and is_ordinary_zero and self.has_deepspeeds_muon:  # it kept whole matrices
            sharding = self._shardings[group]
            parts = (sharding.part(rank, index) for index in range(len(sharding.sizes)))
            return flat[next(filter(None, parts)).start :]
        return flat

    def _optimizer(self, rank: int) -> dict[str, Any]:
        return self._file(rank)["optimizer_state_dict" if self._stage == 3 else "base_optimizer_state"]

    def _file(self, rank: int) -> dict[str, Any]:
        if rank not in self._files:
            self._files[rank] = _map(self._paths[rank])["optimizer_state_dict"]
        return self._files[rank]


_OPTIMIZER_FILE = re.compile(r"pp_rank_(\d+)_.*optim")


def read_model_file(folder: Path, names: Collection[str]) -> dict[str, Any]:
    """The first rank's: the shapes, the buffers and, below stage 3, the weights as the passes use them."""
    return _map(folder / min(name for name in names if name.endswith("model_states.pt")))


def _map(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", mmap=True, weights_only=False)
    except FileNotFoundError:
        raise RunError(
            f"{path} was removed meanwhile, as a running job does with old checkpoints. Try again."
        ) from None
