"""The ranks of a run: connecting them, and running a function on one or all of them."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ..common.errors import RunError
from .slow_work import slow_work

T = TypeVar("T")


class MeshPosition(NamedTuple):
    """A rank's coordinates in the mesh of data-parallel and sequence-parallel ranks.

    Data ranks read different rows. Sequence ranks, which are consecutive, each take a slice of the same rows.
    """

    data_rank: int
    data_ranks: int
    sequence_rank: int
    sequence_ranks: int
    device: torch.device


@dataclass(frozen=True)
class World:
    """This process's rank, the world size and the device, all read from the launcher's environment variables."""

    rank: int
    size: int
    device: torch.device

    @classmethod
    def find(cls) -> "World":
        if "WORLD_SIZE" not in os.environ and (tasks := _tasks_of_another_launcher()) > 1:
            raise RunError(
                f"This is one of {tasks} tasks that have no ranks, so each would train alone on the first GPU. "
                "Launch them with scripts/slurm.sh or torchrun. For separate runs on purpose, set WORLD_SIZE=1."
            )
        local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if 0 < gpus <= local_rank:
            raise RunError(f"This node has {gpus} GPUs, too few for local rank {local_rank}. Start one rank per GPU.")
        device = torch.device("cuda", local_rank) if gpus else torch.device("cpu")
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def mesh(self, sequence_ranks: int) -> MeshPosition:
        data_rank, sequence_rank = divmod(self.rank, sequence_ranks)
        return MeshPosition(data_rank, self.size // sequence_ranks, sequence_rank, sequence_ranks, self.device)

    def connect(self, timeout_minutes: float) -> None:
        """Initialises the default process group if necessary, and sets the timeout of all present and future groups."""
        set_timeout_of_all_groups(timeout_minutes)
        if dist.is_initialized():
            return
        options: dict[str, Any] = {"timeout": timedelta(minutes=timeout_minutes)}
        if self.size == 1:  # An in-memory store needs no port.
            options |= {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        if self.on_gpu:
            torch.cuda.set_device(self.device)
            options["device_id"] = self.device
        dist.init_process_group("nccl" if self.on_gpu else "gloo", **options)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """All-reduces `x` in place, and returns it."""
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def on_all(self, function: Callable[[], T]) -> list[T]:
        """Calls `function` on every rank and all-gathers the results.

        If it raises a `RunError` or an `OSError` on any rank, all ranks raise a `RunError`, so that none hangs.
        """
        outcome: Any
        try:
            with slow_work():
                outcome = function()
        except (RunError, OSError) as error:
            outcome = error
        outcomes = [outcome] * self.size
        if self.size > 1:
            dist.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise RunError(str(outcome)) from None
        return outcomes

    def on_main(self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0, and returns its result on every rank."""
        results: list[Any] = self.on_all(function if self.is_main else lambda: None)
        return results[0]

    def store(self, name: str) -> dist.Store:
        """Returns a key-value store that all ranks share. It uses no collectives, so any thread may call it."""
        return dist.PrefixStore(name, distributed_c10d._get_default_store())


def _tasks_of_another_launcher() -> int:
    """Counts the tasks that srun or mpirun started with this one. A batch script itself has SLURM_NTASKS too."""
    names = ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
    if os.environ.get("SLURM_PROCID", "0") != "0":
        names.append("SLURM_NTASKS")
    return max(int(os.environ.get(name) or 1) for name in names)


def set_timeout_of_all_groups(minutes: float) -> None:
    """Sets the timeout of every existing process group, and torch's default for new ones.

    DeepSpeed and the device mesh create groups with that default. torch has no public API to set it, or to list the
    groups that an earlier job of a sweep has left.
    """
    timeout = timedelta(minutes=minutes)
    distributed_c10d.default_pg_timeout = timeout
    distributed_c10d.default_pg_nccl_timeout = timeout
    for group in distributed_c10d._world.pg_map:
        group.set_timeout(timeout)
