"""Sorts finished runs into ladders. The runs of a ladder share a family and a recipe, and differ in their scale."""

import json
import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from ...common.errors import RunError
from ...configs.catalogue import shape_of, without_size
from ...model.architecture import KERNEL_OPTIONS, Architecture
from ...training.planning.memory import meta_model
from ..comparison import check_one_tokenizer, labels_of
from ..runs import Run, Settings, read_runs

log = logging.getLogger(__name__)

SHAPE = (
    "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "expert_size", "state_heads",
    "state_key_heads",
)  # fmt: skip
# Runs of one ladder agree in these sections and keys, except for those that follow the scale.
OF_A_RECIPE = ("model.", "data.", "objective.", "optimizer.", "schedule.", "train.seq_len", "train.precision")
OF_THE_SCALE = {
    *(f"model.{name}" for name in (*SHAPE, *KERNEL_OPTIONS)),
    *("optimizer.lr", "data.shuffle_rows", "schedule.warmup_steps", "schedule.decay_fraction"),
}


class Point(NamedTuple):
    """The final loss of one shape after one number of tokens, as a mean over its seeds."""

    parameters: int  # the active ones, with the embedding
    tokens: int
    flops: float
    loss: float
    seeds: int
    lr: float
    batch_tokens: int


class Ladder(NamedTuple):
    label: str
    points: list[Point]  # from the fewest parameters and tokens on
    largest: Settings  # of the last point's runs

    def parameters_at(self, size: str) -> int:
        """Counts the active parameters of the ladder's model at a size of the presets, with its own vocabulary."""
        own = {key.removeprefix("model."): x for key, x in self.largest.items() if key.startswith("model.")}
        preset = Architecture(**shape_of(without_size(self.largest["name"]), size))
        shape = {name: getattr(preset, name) for name in SHAPE}
        return meta_model(replace(Architecture(**own), **shape)).active_parameters()


def read_ladders(paths: list[Path]) -> list[Ladder]:
    runs = [(settings, run) for settings, run in read_runs(paths) if _is_usable(settings, run)]
    if not runs:
        raise RunError("None of these runs has finished with a val_loss. Finish them, with validation.every set.")
    check_one_tokenizer({str(run.path): run.tokenizer for _, run in runs})
    if other := next((run for _, run in runs if run.held_out != runs[0][1].held_out), None):
        raise RunError(
            f"{runs[0][1].path} and {other.path} validated on different texts, so one law cannot hold both. "
            "Fit them apart, or give the runs one data.validation_path."
        )
    by_recipe = defaultdict(list)
    for settings, run in runs:
        by_recipe[_as_key(_recipe(settings))].append((settings, run))
    firsts = [members[0][0] for members in by_recipe.values()]
    labels = labels_of([_recipe(first) | {"name": without_size(first["name"])} for first in firsts])
    return [_ladder(label, members) for label, members in zip(labels, by_recipe.values())]


def _is_usable(settings: Settings, run: Run) -> bool:
    if settings["run.init_from"]:
        reason = "began with trained weights"
    elif run.final_tokens not in run.validations:
        reason = "has not finished with a val_loss"
    elif run.final_tokens not in run.flops or run.active_parameters is None:
        reason = "is from a release that did not log FLOPs"
    else:
        return True
    log.warning("%s %s, and is left out.", run.path, reason)
    return False


def _recipe(settings: Settings) -> Settings:
    return {key: x for key, x in settings.items() if key.startswith(OF_A_RECIPE) and key not in OF_THE_SCALE}


def _ladder(label: str, runs: list[tuple[Settings, Run]]) -> Ladder:
    """Averages seeds. Of runs at one scale that differ otherwise, as in their learning rate, it keeps the best."""
    seeds = defaultdict(list)
    for settings, run in runs:
        seeds[_as_key(settings)].append((settings, run))
    best: dict[tuple[int, int], tuple[Point, Settings]] = {}
    for members in seeds.values():
        point = _point(members[0][0], [run for _, run in members])
        scale = point.parameters, point.tokens
        if scale not in best or point.loss < best[scale][0].loss:
            best[scale] = point, members[0][0]
    return Ladder(label, [best[scale][0] for scale in sorted(best)], largest=best[max(best)][1])


def _point(settings: Settings, runs: list[Run]) -> Point:
    tokens, parameters = runs[0].final_tokens, runs[0].active_parameters
    assert tokens is not None and parameters is not None
    return Point(
        parameters=parameters,
        tokens=tokens,
        flops=mean(run.flops[tokens] for run in runs),
        loss=mean(run.validations[tokens][1] for run in runs),
        seeds=len(runs),
        lr=settings["optimizer.lr"],
        batch_tokens=settings["train.batch_size"] * settings["train.seq_len"],
    )


def _as_key(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True, default=str)
