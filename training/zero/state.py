"""Converts between the optimizer's partitions and a checkpoint's named shards, for any ZeRO stage and rank count."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...artifacts.checkpoint.reading import Reader, open_checkpoint
from ...artifacts.checkpoint.tensors import Shard
from ...common.errors import RunError
from ..world import World
from .experts import share_of
from .groups import Groups
from .library import start_deepspeed
from .partitions import Partition


class State:
    """Saves and loads the weights and optimizer state of a DeepSpeed engine. All ranks call each method together.

    Args:
        is_first_copy: whether this rank saves its partitions. Of the ranks that hold the same values, only one does.
    """

    def __init__(
        self, engine: Any, groups: Groups, partitions: list[Partition], world: World, is_first_copy: bool
    ) -> None:
        self._engine = engine
        self._groups = groups
        self._partitions = partitions
        self._world = world
        self._is_first_copy = is_first_copy
        self._gathered = start_deepspeed(world.device).zero.GatheredParameters

    def shards(self) -> list[Shard]:
        """Returns this rank's part of a checkpoint."""
        names = self._names()
        shards: list[Shard] = []
        for partition in self._partitions if self._is_first_copy else ():
            shards += shards_of(partition, self._groups.optimizer.state.get(partition.master, {}), names)
        for tensor in self._unoptimized(names):
            with self._gathered([tensor]):
                if self._world.is_main:
                    shards.append(
                        Shard(names[tensor], tensor.shape, range(tensor.numel()), tensor.detach().clone(), {})
                    )
        return shards

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Loads a verified checkpoint, whichever ZeRO stage and number of ranks saved it."""
        names = self._names()
        unoptimized: dict[Tensor, Tensor] = {}

        def read() -> None:
            # Before format 4, the optimizer also held the frozen weights of an fp32 run.
            groups = [
                [names[x] for x in members if x.requires_grad or x.dtype == torch.float32]
                for members in self._groups.with_frozen
            ]
            saved = open_checkpoint(folder, is_verified=True, groups=groups)
            if misfits := {name for x, name in names.items() if saved.shapes.get(name) != _whole_shape(x)}:
                raise RunError(f"The weights in {folder} do not fit the model, as at {min(misfits)}. Restore its code.")
            for partition in self._partitions:
                self._groups.optimizer.state[partition.master] = load_partition(partition, saved, names)
            for tensor in self._unoptimized(names):
                unoptimized[tensor] = saved.weights(names[tensor], range(math.prod(_whole_shape(tensor))))

        self._world.on_all(read)
        for tensor, value in unoptimized.items():
            with self._gathered([tensor], modifier_rank=0):
                tensor.copy_(value.view_as(tensor))
        self._copy_masters_to_model()

    def _copy_masters_to_model(self) -> None:
        optimizer, stage = self._engine.optimizer, self._engine.zero_optimization_stage()
        if stage == 0:
            for master, [weight], *_ in self._partitions:
                weight.copy_(master)
        elif stage < 3:
            optimizer.update_lp_params()
        else:
            optimizer.checkpoint_event_prologue()  # This frees the weights that are gathered.
            for low_precision, partition in zip(optimizer.fp16_partitioned_groups_flat, self._partitions):
                low_precision.copy_(partition.master)
            optimizer.checkpoint_event_epilogue()

    def _names(self) -> dict[Tensor, str]:
        """Names each weight and persistent buffer. A tied weight gets its first name."""
        return {x: name for name, x in reversed(self._engine.module.state_dict(keep_vars=True).items())}

    def _unoptimized(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Picks out the buffers and the frozen weights, of which the optimizer has no copy."""
        optimized = {weight for partition in self._partitions for weight in partition.weights}
        return [x for x in tensors if x not in optimized]


def shards_of(partition: Partition, state: dict[str, Any], names: Mapping[Tensor, str]) -> Iterator[Shard]:
    """Yields this rank's shard of each weight in a partition, as views of the master weights and of their `state`."""
    master = partition.master.detach()
    elementwise = {key: x.flatten() for key, x in state.items() if _is_elementwise(key, x, master)}
    for weight, values, place in partition.parts():
        if values:
            own_state = state | {key: x[place] for key, x in elementwise.items()}
            values = _in_whole(weight, values)
            yield Shard(names[weight], _whole_shape(weight), values, master.flatten()[place], own_state)


def load_partition(partition: Partition, saved: Reader, names: Mapping[Tensor, str]) -> dict[str, Any]:
    """Fills a partition's master weights from a checkpoint, and returns the optimizer's state for them."""
    master = partition.master.detach()
    state: dict[str, Any] = {}
    for weight, values, place in partition.parts():
        values = _in_whole(weight, values)
        master.view(-1)[place] = saved.weights(names[weight], values)
        for key, x in saved.optimizer_state(names[weight], values).items():
            if isinstance(x, Tensor) and x.dim():
                if key not in state:
                    state[key] = torch.zeros_like(master, dtype=x.dtype)
                state[key].view(-1)[place] = x
            elif key not in state:
                state[key] = x.to(master.device, copy=True) if isinstance(x, Tensor) else x
    return state


def _whole_shape(weight: Tensor) -> tuple[int, ...]:
    """Returns the shape of a weight, also if ZeRO-3 has left only an empty tensor or a share of experts."""
    return share.whole_shape if (share := share_of(weight)) else tuple(getattr(weight, "ds_shape", weight.shape))


def _in_whole(weight: Tensor, values: range) -> range:
    """Converts a range of a flattened parameter to one of the whole weight."""
    first = share.first_value if (share := share_of(weight)) else 0
    return range(first + values.start, first + values.stop)


def _is_elementwise(key: str, value: Any, master: Tensor) -> bool:
    if isinstance(value, Tensor) and value.shape == master.shape and key != "step":
        return True
    if isinstance(value, int | float | None) or (isinstance(value, Tensor) and not value.dim()):
        return False
    raise RunError(
        f"The optimizer's state {key!r} is neither a scalar nor a tensor of its weight's shape, so it cannot be "
        "sharded or saved. Use an optimizer with elementwise state."
    )
