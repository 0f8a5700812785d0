"""`tnl train`: one run, or under Hydra's `--multirun` a sweep of them."""

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from ..artifacts.run_files import FINISHED
from ..common.errors import Diverged, RunError
from ..configs.catalogue import families, preset_names, sizes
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
Trains a model. The same run.dir again resumes, with its stored settings wherever the command gives none.

usage: tnl train [key=value ...]        or: python train.py [key=value ...]

  model=FAMILY_SIZE  such as tnl_0.4b. The families are {families},
                     and the sizes {sizes}
  experiment=NAME    a model with a batch and a schedule that suit it, or a sweep:
                     {experiments}
  optimizer=muon     Muon in the place of AdamW
  --multirun         one run for each value, as in optimizer.lr=1e-3,3e-3
  --cfg job          print the config, and do not train

The keys, with their defaults:

{keys}"""
OWN_PRESETS = ("--config-", "-cd", "-cp", "hydra.searchpath")  # the ways to show Hydra another folder of presets


def main(words: list[str] | None = None) -> None:
    words = sys.argv[1:] if words is None else words
    words = [word for word in words if not word.startswith(("--local_rank=", "--local-rank="))]  # from launchers
    if {"-h", "--help"} & set(words):
        print(usage())
        raise SystemExit(0)
    if any(word.partition("=")[0] in ("-c", "--cfg") for word in words):
        words.append("--resolve")  # Defaults are interpolations, and would print as such.
    is_multirun = bool({"-m", "--multirun"} & set(words))
    words.sort(key=lambda word: word[:1] == "~" or ("=" in word and word[0] != "-"))  # Hydra takes no flag among them
    with plain_errors():
        words = [as_override(word, sweep=is_multirun) for word in words]
        check_overrides(
            [word for word in words if "=" in word and not word.startswith("-")],
            own_presets=any(word.startswith(OWN_PRESETS) for word in words),
        )
        words += displaced_by(words)
    jobs = Jobs(words)
    jobs.hydra_entry_point()()
    with plain_errors():
        jobs.conclude()


def usage() -> str:
    return USAGE.format(
        families=", ".join(families()),
        sizes=", ".join(sizes()),
        experiments=", ".join(preset_names()["experiment"]),
        keys=describe_keys(all_keys()),
    )


def _tasks(config: Config) -> Any:
    from ..eval.scoring.during_training import Tasks

    return Tasks(config.validation)


@dataclass
class Jobs:
    """The runs of one command, which Hydra composes and starts in turn."""

    words: list[str]
    is_sweep: bool = False
    diverged: list[str] = field(default_factory=list)

    def hydra_entry_point(self) -> Callable[..., None]:
        sys.argv[1:] = self.words  # Hydra reads its arguments nowhere else

        @hydra.main(config_path="pkg://tnl.configs", config_name="train", version_base="1.3")
        def run(composed: DictConfig) -> None:
            with plain_errors():
                self.run(composed)

        return run

    def run(self, composed: DictConfig) -> None:
        job = HydraConfig.get()
        self.is_sweep = job.mode == RunMode.MULTIRUN
        values = to_values(composed)
        if self.is_sweep and values["run"]["dir"]:
            folder = job_folder(typed_overrides(job), self.words, preset=job.sweeper.get("params") or ())
            values["run"]["dir"] = os.path.join(str(values["run"]["dir"]), folder)
        given = given_keys(composed, job)
        config = checked(inherit(values, given, ranks=launched_ranks()), given)

        from ..training.loop import train  # after the checks, which need not wait for transformers
        from ..training.stopping import announce_stop

        try:
            path = train(config, _tasks(config)) if config.validation.tasks else train(config)
        except Diverged:
            if not self.is_sweep:
                raise
            log.warning("This job diverged. The sweep goes on.")
            self.diverged.append(config.run.dir or " ".join(typed_overrides(job)))
            return
        if path and not (path / FINISHED).exists():
            if config.checkpoint.enabled:  # or the same command would start over, and stop again
                announce_stop()
            if self.is_sweep:
                raise SystemExit(0)  # a request to stop holds for the later jobs too

    def conclude(self) -> None:
        """Reports how a sweep ended, to its user and to a batch script that sets `TNL_SWEEP_FINISHED`."""
        if self.diverged:
            raise RunError(f"These jobs diverged, and need a lower optimizer.lr: {'; '.join(self.diverged)}")
        if self.is_sweep and (marker := os.environ.get("TNL_SWEEP_FINISHED")):
            Path(marker).parent.mkdir(parents=True, exist_ok=True)
            Path(marker).touch()
