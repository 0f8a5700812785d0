"""Decides which checkpoints stay: the newest few, the milestones, which are never deleted, and some weights."""

import logging
from dataclasses import replace
from pathlib import Path

from ...artifacts.checkpoint import folder as files
from ...artifacts.checkpoint.reading import read_weights
from ...artifacts.checkpoint.tensors import write_tensors
from ...common.errors import RunError
from ...configs.schema import Checkpoint

log = logging.getLogger(__name__)

KEEP = "keep"  # This empty file makes its checkpoint a milestone. Users may add it themselves.


def mark_milestones(run: Path, settings: Checkpoint) -> None:
    """Marks the checkpoints that these settings keep for good, so that later settings cannot delete them."""
    for step in filter(settings.is_milestone, files.saved_steps(run)):
        (files.folder_of(run, step) / KEEP).touch()


def prune(run: Path, settings: Checkpoint) -> None:
    """Deletes the old checkpoints that are not milestones. A failure here never stops the run or loses a checkpoint."""
    mark_milestones(run, settings)
    for step in files.saved_steps(run)[: -settings.keep_last]:
        folder = files.folder_of(run, step)
        try:
            _retire(run, folder)
        except files.DamagedCheckpoint as error:
            log.warning("The checkpoint of step %d is damaged: %s. It is set aside.", step, error)
            files.set_aside(folder, "damaged")
        except (OSError, RunError) as error:
            log.warning("The checkpoint of step %d stays for now, because pruning it failed: %s", step, error)
    files.remove_leftovers(run)


def _retire(run: Path, folder: Path) -> None:
    """Deletes a checkpoint, unless it ends a schedule or the settings that it was saved under keep it."""
    if (folder / KEEP).exists():
        return
    manifest = files.read_manifest(folder)
    step, saved_under = manifest.step, manifest.config["checkpoint"]
    settings = Checkpoint(**{key: saved_under[key] for key in ("keep_every", "keep_steps", "weights_every")})
    if settings.is_milestone(step) or manifest.ends_early or step == manifest.config["train"]["steps"]:
        return
    if settings.keeps_weights(step):
        _keep_weights(folder, manifest, files.weights_folder_of(run, step))
    doomed = files.partial_folder_of(folder)
    doomed.parent.mkdir(exist_ok=True)
    folder.rename(doomed)  # A rename comes first, so that a kill cannot leave half a checkpoint under its name.


def _keep_weights(full: Path, manifest: files.Manifest, final: Path) -> None:
    partial = files.partial_folder_of(final)
    entry = write_tensors(partial / files.WEIGHTS, read_weights(full))
    if final.exists():
        files.set_aside(final, "abandoned")
    files.commit(partial, final, replace(manifest, files={files.WEIGHTS: entry}))
