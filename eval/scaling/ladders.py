"""Sorts finished runs into ladders. The runs of a ladder share a family and a recipe, and differ in their scale."""

import logging
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from ...common.errors import RunError
from ...configs.catalogue import preset_names, without_size
from ...configs.presets import preset_defaults
from ...model.architecture import KERNEL_OPTIONS, Architecture
from ...training.planning.memory import meta_model
from ..comparison import check_one_tokenizer
from ..runs import Run, Seeds, Settings, flat_settings, identity, read_seeds

log = logging.getLogger(__name__)

SHAPE = (
    "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "expert_size", "state_heads",
    "state_key_heads",
)  # fmt: skip
# Runs of one ladder agree in these sections and keys, except for those that follow the scale.
OF_A_RECIPE = (
    "model.", "data.", "objective.", "optimizer.", "schedule.", "train.seq_len", "train.length_", "train.precision",
    "train.z_loss",
)  # fmt: skip
OF_THE_SCALE = (
    *(f"model.{name}" for name in (*SHAPE, *KERNEL_OPTIONS)),
    *("optimizer.lr", "data.shuffle_rows", "schedule.warmup_", "schedule.decay_"),
)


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
    path: Path  # of one of those runs

    def parameters_at(self, size: str) -> int:
        """Counts the active parameters of the ladder's model at a size of the presets, with its own vocabulary."""
        if (preset := f"{without_size(self.largest['name'])}_{size}") in _model_presets():
            settings = _preset(preset) | _recipe(self.largest)
        else:
            settings = self.largest | {f"model.{name}": _preset(f"tnl_{size}")[f"model.{name}"] for name in SHAPE}
        options = {key.removeprefix("model."): x for key, x in settings.items() if key.startswith("model.")}
        return meta_model(Architecture(**options)).active_parameters()


def read_ladders(paths: list[Path]) -> list[Ladder]:
    usable = [(settings, [x for x in seeds if _is_usable(settings, x)]) for settings, seeds in read_seeds(paths)]
    groups = [(settings, seeds) for settings, seeds in usable if seeds]
    runs = [run for _, seeds in groups for run in seeds]
    if not runs:
        raise RunError("None of these runs has finished with a val_loss. Finish them, with validation.every set.")
    check_one_tokenizer({str(run.path): run.tokenizer for run in runs})
    _check_one_text(runs)
    by_recipe = defaultdict(list)
    for settings, seeds in groups:
        family = without_size(settings["name"]) if settings["name"] in _model_presets() else None
        by_recipe[identity(_recipe(settings) | {"family": family})].append((settings, seeds))
    firsts = [members[0][0] for members in by_recipe.values()]
    return [_ladder(_label(members[0][0], firsts), members) for members in by_recipe.values()]


def _check_one_text(runs: list[Run]) -> None:
    for run in runs:
        if (run.held_out, run.validation_tokens) != (runs[0].held_out, runs[0].validation_tokens):
            raise RunError(
                f"{runs[0].path} and {run.path} validated on different texts, so one law cannot hold both. "
                "Fit them apart, or give the runs the same data and validation.tokens."
            )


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


@cache
def _model_presets() -> frozenset[str]:
    return frozenset(preset_names()["model"])


@cache
def _preset(name: str) -> Settings:
    return flat_settings(preset_defaults(name))


def _recipe(settings: Settings) -> Settings:
    """Returns what a run changed in its preset, apart from the scale. A family's presets may differ in any key."""
    changed = {key: x for key, x in settings.items() if x != _preset(settings["name"]).get(key)}
    return {key: x for key, x in changed.items() if key.startswith(OF_A_RECIPE) and not key.startswith(OF_THE_SCALE)}


def _label(own: Settings, ladders: list[Settings]) -> str:
    """Names a ladder by its family, and by the settings that another ladder of that family lacks."""
    family = without_size(own["name"])
    namesakes = [_recipe(other) for other in ladders if without_size(other["name"]) == family]
    distinct = {key: x for key, x in _recipe(own).items() if any(other.get(key, ...) != x for other in namesakes)}
    return " ".join([family, *(f"{key}={x}" for key, x in distinct.items())])


def _ladder(label: str, groups: list[Seeds]) -> Ladder:
    """Averages seeds. Of runs at one scale that differ otherwise, as in their learning rate, it keeps the best."""
    candidates = [(_point(settings, seeds), settings, seeds[0]) for settings, seeds in groups]
    points: list[Point] = []
    for point, settings, run in sorted(candidates, key=lambda x: (x[0].parameters, x[0].tokens, x[0].loss)):
        if points and (point.parameters, point.tokens) == (points[-1].parameters, points[-1].tokens):
            log.warning("%s is left out, because another run of its scale has a lower loss.", run.path)
        else:
            points.append(point)
            largest, path = settings, run.path
    return Ladder(label, points, largest, path)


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
