"""Implements `tnl train`, which composes the config and runs one job or, with Hydra's `--multirun`, a sweep."""

import importlib
import logging
import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from ..artifacts.run_files import FINISHED
from ..common.errors import Diverged, RunError
from ..common.imports import without_garbage_collection
from ..configs.catalogue import expert_sizes, families, preset_names, sizes
from ..configs.counts import displaced_by
from ..configs.keys import all_keys
from ..configs.load import checked, given_keys, launched_ranks, to_values, typed_overrides
from ..configs.overrides import as_override, check_overrides, job_folder
from ..configs.schema import Config
from ..training.start.inheriting import inherit
from .terminal.errors import plain_errors
from .terminal.options import describe_keys

log = logging.getLogger(__name__)

USAGE = """\
Trains a model. An existing run.dir resumes, with its stored settings for any key that the command does not set.

usage: tnl train [key=value ...]        or: python train.py [key=value ...]

  model=FAMILY_SIZE  such as tnl_0.4b. The families are {families},
                     and the sizes {sizes}
  experiment=NAME    a model with a batch and a schedule that suit it, or a sweep:
                     {experiments}
  optimizer=muon     Muon instead of AdamW
  --multirun         one run for each value, as in optimizer.lr=1e-3,3e-3
  --cfg job          print the config, and do not train

The keys, with their defaults:

{keys}"""
OWN_PRESETS = ("--config-", "-cd", "-cp", "hydra.searchpath")  # These give Hydra a user's own folder of presets.


def main(words: list[str] | None = None) -> None:
    words = sys.argv[1:] if words is None else words
    words = [word for word in words if not word.startswith(("--local_rank=", "--local-rank="))]  # Launchers add it.
    if {"-h", "--help"} & set(words):
        print(usage())
        raise SystemExit(0)
    if any(word.partition("=")[0] in ("-c", "--cfg") for word in words):
        words.append("--resolve")  # Defaults are interpolations, and would print as such.
    is_multirun = bool({"-m", "--multirun"} & set(words))
    # Hydra accepts no flag between two overrides, so the flags go first.
    words.sort(key=lambda word: word[:1] == "~" or ("=" in word and word[0] != "-"))
    with plain_errors():
        words = [as_override(word, sweep=is_multirun) for word in words]
        check_overrides(
            [word for word in words if "=" in word and not word.startswith("-")],
            own_presets=any(word.startswith(OWN_PRESETS) for word in words),
        )
        words += displaced_by(words)
    _run_jobs(words)


def usage() -> str:
    return USAGE.format(
        families=", ".join(families()),
        sizes=", ".join([*sizes(), *expert_sizes()]),
        experiments=", ".join(preset_names()["experiment"]),
        keys=describe_keys(all_keys()),
    )


def _run_jobs(words: list[str]) -> None:
    """Lets Hydra compose and run each job in turn. In a sweep, a job that diverges does not stop the others."""
    is_sweep = False
    diverged: list[str] = []

    @hydra.main(config_path="pkg://tnl.configs", config_name="train", version_base="1.3")
    @plain_errors()
    def run(composed: DictConfig) -> None:
        nonlocal is_sweep
        job = HydraConfig.get()
        is_sweep = job.mode == RunMode.MULTIRUN
        values = to_values(composed)
        if is_sweep and values["run"]["dir"]:
            folder = job_folder(typed_overrides(job), words, preset=job.sweeper.get("params") or ())
            values["run"]["dir"] = os.path.join(str(values["run"]["dir"]), folder)
        given = given_keys(composed, job)
        with without_garbage_collection():
            config = checked(inherit(values, given, ranks=launched_ranks()), given)  # It looks up the model's layers.
            importlib.import_module("tnl.training.loop")
        try:
            is_finished = _train(config)
        except Diverged:
            if not is_sweep:
                raise
            log.warning("This job diverged. The sweep goes on.")
            diverged.append(config.run.dir or " ".join(typed_overrides(job)))
            return
        if is_sweep and not is_finished:
            raise SystemExit(0)  # A request to stop applies to the later jobs too.

    sys.argv[1:] = words  # Hydra reads its arguments only from here.
    run()
    with plain_errors():
        if diverged:
            raise RunError(f"These jobs diverged, and need a lower optimizer.lr: {'; '.join(diverged)}")
        if is_sweep and (marker := os.environ.get("TNL_SWEEP_FINISHED")):  # A batch script can wait for this file.
            Path(marker).parent.mkdir(parents=True, exist_ok=True)
            Path(marker).touch()


def _train(config: Config) -> bool:
    """Runs one job, and returns False if it was stopped with steps left."""
    from ..training.loop import train  # These are slow to import, and a mistake in the config need not wait for them.
    from ..training.stopping import announce_stop

    if config.validation.tasks:
        from ..eval.scoring.during_training import Tasks

        path = train(config, Tasks(config.validation))
    else:
        path = train(config)
    is_finished = path is None or (path / FINISHED).exists()
    if not is_finished and config.checkpoint.enabled:  # Without a checkpoint, a requeued job would start over.
        announce_stop()
    return is_finished
