"""Opens a checkpoint of any format version, and reads a model's weights from it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from ...common.errors import RunError
from .folder import WEIGHTS, DamagedCheckpoint, folder_of, read_manifest, saved_steps, verify, weights_folder_of
from .pickled import ShardedReader, UnshardedReader
from .tensors import INDEX, TensorReader

OBJECTIVE = "objective."  # The names of the objective's own weights start with this.
Reader = TensorReader | ShardedReader | UnshardedReader


def steps_with_weights(run: Path) -> list[int]:
    """Lists the steps of a run's full and weights-only checkpoints in order, and refuses a run that has none."""
    steps = sorted({*saved_steps(run), *saved_steps(run, kind="weights")})
    if not steps:
        raise RunError(f"{run} holds no checkpoint. Name the folder of a run that has saved one.")
    return steps


def find_checkpoint(run: Path, step: int | None) -> Path:
    """Returns the folder that holds the weights of a step, by default the latest."""
    steps = steps_with_weights(run)
    if step is not None and step not in steps:
        raise RunError(f"{run} has no checkpoint of step {step}. The saved steps are {', '.join(map(str, steps))}.")
    step = steps[-1] if step is None else step
    folder = folder_of(run, step) if folder_of(run, step).exists() else weights_folder_of(run, step)
    with _suggesting_another_step(folder):
        read_manifest(folder)
    return folder


def open_checkpoint(folder: Path, is_verified: bool = False, groups: list[list[str]] | None = None) -> Reader:
    """Opens a full checkpoint. Each file is compared with its checksum before it is first read.

    Args:
        is_verified: the ranks of a job have just verified all files between them, so none is checked again.
        groups: the weights' names in each optimizer group, which `UnshardedReader` needs for the optimizer's state.
    """
    manifest = read_manifest(folder)

    def locate(name: str) -> Path:
        if not is_verified or name not in manifest.files:
            verify(folder, manifest, [name])
        return folder / name

    if INDEX in manifest.files:
        return TensorReader(locate)
    stage = manifest.config["parallel"]["zero_stage"]
    return ShardedReader(locate, manifest.files, stage) if stage else UnshardedReader(locate, groups)


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Returns a checkpoint's fp32 weights and its buffers by name. A tied weight appears under its first name only."""
    manifest = read_manifest(folder)
    if WEIGHTS in manifest.files:
        verify(folder, manifest, [WEIGHTS])
        return load_file(folder / WEIGHTS)
    saved = open_checkpoint(folder)
    return {name: saved.weights(name, range(math.prod(shape))).view(shape) for name, shape in saved.shapes.items()}


def read_mean_weights(folders: Sequence[Path]) -> dict[str, Tensor]:
    """Averages the weights of some checkpoints of one run, with two of them in memory at a time.

    It leaves out the objective's weights. Integer buffers are not averaged, and come from the first checkpoint.
    """
    with _suggesting_another_step(folders[0]):
        total = {name: x for name, x in read_weights(folders[0]).items() if not name.startswith(OBJECTIVE)}
    averaged = [name for name, x in total.items() if x.is_floating_point() and len(folders) > 1]
    for folder in folders[1:]:
        with _suggesting_another_step(folder):
            weights = read_weights(folder)
        for name in averaged:
            total[name] = total[name] + weights.pop(name)
    for name in averaged:
        total[name].div_(len(folders))
    return total


@contextmanager
def _suggesting_another_step(folder: Path) -> Iterator[None]:
    try:
        yield
    except DamagedCheckpoint as error:
        if not folder.exists():
            raise RunError(f"{folder} was deleted meanwhile, as a running job prunes old steps. Try again.") from None
        steps = ", ".join(map(str, steps_with_weights(folder.parents[1])))
        raise RunError(
            f"The checkpoint is damaged: {error}. Restore it, or choose another with step=N. "
            f"The saved steps are {steps}."
        ) from None
