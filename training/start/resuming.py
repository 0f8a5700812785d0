"""Verifies the checkpoint that a run continues from, and falls back to an earlier one if it is damaged."""

import logging
from functools import partial
from pathlib import Path

from ...artifacts.checkpoint import folder as files
from ...common.errors import RunError
from ...configs.schema import Config
from ..feeding.text import TokenSource
from ..saving.retention import mark_milestones
from ..world import World
from .finding import Start
from .same_run import check_same_run

log = logging.getLogger(__name__)


def verified_start(run: Path, found: Start | None, config: Config, mixture: TokenSource, world: World) -> Start | None:
    """Returns the run's newest undamaged checkpoint or else its parent's, if any. All ranks call it together.

    It also sets aside the run's later checkpoints, since their steps are about to be trained again.

    Args:
        found: what `find_start` gave, before this job held the run folder.
    """
    world.on_main(lambda: files.remove_leftovers(run))
    damaged: list[Path] = []
    for step in reversed(world.on_main(lambda: files.saved_steps(run))):
        folder = files.folder_of(run, step)
        if damage := _find_damage(folder, world):
            log.warning("The checkpoint of step %d is damaged: %s.", step, damage)
            damaged.append(folder)
            continue
        start = Start(run, files.read_manifest(folder))
        check_same_run(run, start.manifest, config, mixture)
        world.on_main(partial(_go_back_to, start, damaged, config))
        return start
    if damaged:
        raise RunError(f"Every checkpoint in {run} is damaged. Restore one, or set another run.dir to start again.")
    if world.on_main(lambda: files.saved_steps(run, kind="weights")):
        raise RunError(
            f"The checkpoints in {run} hold only weights, so the run cannot resume. "
            "Set a new run.dir. To keep the weights, name this folder in run.init_from."
        )
    if found and (damage := _find_damage(found.folder, world)):
        raise RunError(f"The parent's checkpoint is damaged: {damage}. Restore it, or set another run.branch_step.")
    return found


def _go_back_to(start: Start, damaged: list[Path], config: Config) -> None:
    for folder in damaged:
        files.set_aside(folder, "damaged")
    files.set_aside_after(start.run, start.manifest.step, "abandoned")
    mark_milestones(start.run, config.checkpoint)


def _find_damage(folder: Path, world: World) -> str | None:
    return next(filter(None, world.on_all(lambda: files.find_damage(folder, world.rank, world.size))), None)
