"""Finds the checkpoint that a command continues: the newest in its own folder or, for a new branch, its parent's."""

import glob
import os
from pathlib import Path
from typing import NamedTuple

from ...artifacts.checkpoint.folder import Manifest, folder_of, latest_manifest, read_manifest, saved_steps
from ...artifacts.run_files import read_branch
from ...common.errors import RunError
from ...common.paths import user_path


class Start(NamedTuple):
    """A checkpoint to continue from. A run that has none starts from random weights or from `run.init_from`."""

    run: Path  # the folder of the run that saved it
    manifest: Manifest
    is_parent: bool = False

    @property
    def folder(self) -> Path:
        return folder_of(self.run, self.manifest.step)

    def places_of(self, path: str) -> list[str]:
        """Lists where a path of the checkpoint's config may be now, starting with where it was.

        The others are for a project that has moved since: the path as it moved with the run folder and, if it is no
        longer where it was, as it moved with the working folder.
        """
        cwd = self.manifest.cwd or os.getcwd()
        original = Path(os.path.normpath(Path(cwd, path)))
        moves = [(Path(self.manifest.config["run"]["dir"]), self.run)]
        if not is_there(str(original)):
            moves.append((Path(cwd), Path.cwd()))
        places = [original]
        for old, new in moves:
            old, new = Path(os.path.normpath(old)), Path(os.path.normpath(new))
            while old.name and old.name == new.name:
                old, new = old.parent, new.parent
            if original.is_relative_to(old):
                places.append(new / original.relative_to(old))
        return [str(place) for place in places]

    def find(self, path: str) -> str:
        """Returns where a path of the checkpoint's config is now. A hub name, which is no file, stays as it is."""
        return next(filter(is_there, self.places_of(path)), path)

    def began_from(self, key: str, given: str | None) -> str | None:
        """Returns the checkpoint's `run.init_from` or `run.branch_from`, and refuses a command that names another."""
        stored = self.manifest.config["run"][key]
        if given is None:
            return stored and next(filter(is_there, reversed(self.places_of(stored))), stored)  # A copy names its own.
        if given == stored:  # This may be a name on the hub, which is no path.
            return given
        path = user_path(given, f"run.{key}")
        if stored is None or os.path.realpath(path) not in map(os.path.realpath, self.places_of(stored)):
            raise RunError(
                f"{self.run} holds another run: run.{key} was {stored or 'not set'}. "
                f"Leave run.{key} out to resume it, or set a new run.dir."
            )
        return str(path.absolute())


def is_there(path: str) -> bool:
    return os.path.exists(path) or bool(glob.glob(path, recursive=True))


def find_start(folder: str | None, branch_from: str | None = None, branch_step: int | None = None) -> Start | None:
    """Finds the start for these values of `run.dir`, `run.branch_from` and `run.branch_step`, by manifests alone."""
    run = None if folder is None else user_path(folder, "run.dir").absolute()
    parent = None if branch_from is None else user_path(branch_from, "run.branch_from").resolve()
    if run and run.resolve() == parent:
        raise RunError(f"{parent} is the parent, and a branch needs its own folder. Set a new run.dir.")
    if run and (saved := latest_manifest(run)):
        return Start(run, saved)
    if parent is None:
        return None
    steps = saved_steps(parent)
    if not steps:
        raise RunError(f"run.branch_from={branch_from} holds no checkpoint. Name the folder of a run that has one.")
    began = read_branch(run) if run and branch_step is None else None
    if began and (began.parent == str(parent) or not os.path.exists(began.parent)):
        branch_step = began.step  # The branch stopped before its first save, and the parent may have gone on.
    if branch_step is not None and branch_step not in steps:
        raise RunError(
            f"{parent} has no checkpoint of step {branch_step} with the optimizer's state. "
            f"Set run.branch_step to one of {', '.join(map(str, steps))}."
        )
    return Start(parent, read_manifest(folder_of(parent, branch_step or steps[-1])), is_parent=True)
