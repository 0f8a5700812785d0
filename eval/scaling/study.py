"""Runs `tnl fit`: fits a law to each ladder, predicts a planned run, and finds the compute that a loss takes."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import RunError
from ..reports.scaling import write_report
from .ladders import Ladder, read_ladders
from .law import LEAST_LEVELS, LEAST_POINTS, Fit, fit_law

log = logging.getLogger(__name__)

INTERVAL = (0.05, 0.95)
SAME_LEVEL = 1.2  # Sizes or token counts within this factor count as one.


class Planned(NamedTuple):
    """A run to predict. It has either a size of the presets or a number of active parameters."""

    size: str | None
    parameters: int | None
    tokens: int


def fit_runs(paths: list[Path], out: Path, planned: Planned | None = None, losses: Sequence[float] = ()) -> None:
    """Writes `fit.json`, `.md` and `.png`. Without `losses`, it takes the lowest that every ladder has reached."""
    ladders, fits, obstacles = [], [], []
    for ladder in read_ladders(paths):
        try:
            fits.append(_fit(ladder))
            ladders.append(ladder)
        except RunError as obstacle:
            obstacles.append(str(obstacle))
    if not fits:
        raise RunError("\n".join(obstacles))
    for message in obstacles:
        log.warning("%s It is left out.", message)
    losses = losses or [max(min(point.loss for point in ladder.points) for ladder in ladders)]
    entries = [_entry(ladder, fit) for ladder, fit in zip(ladders, fits)]
    for entry, ladder, fit in zip(entries, ladders, fits):
        entry["prediction"] = planned and _prediction(ladder, fit, planned)
        entry["needed"] = [_needed(ladder, fit, loss, reference=(ladders[0], fits[0])) for loss in losses]
    write_report({"version": 1, "interval": INTERVAL, "losses": list(losses), "ladders": entries}, out)


def _fit(ladder: Ladder) -> Fit:
    parameters, tokens, losses = np.array([(x.parameters, x.tokens, x.loss) for x in ladder.points], float).T
    sizes, lengths = _levels(parameters), _levels(tokens)
    if len(losses) < LEAST_POINTS or min(sizes, lengths) < LEAST_LEVELS or _levels(tokens / parameters) < 2:
        raise RunError(
            f"{ladder.label}, as in {ladder.path}, has {len(losses)} run(s), of {sizes} size(s) and {lengths} "
            f"number(s) of tokens. A law needs {LEAST_POINTS}, with {LEAST_LEVELS} of each and at least two ratios of "
            "tokens to parameters. Add runs with the same settings, as experiment=ladder does."
        )
    if (fit := fit_law(parameters, tokens, losses)) is None:
        raise RunError(
            f"The loss of {ladder.label} does not fall clearly with both the parameters and the tokens. "
            "Train for longer, add seeds, or check the learning rate."
        )
    if fit.is_at_a_limit or fit.is_noisy:
        log.warning(
            "These runs do not settle the law of %s, so its intervals may be too narrow. Add seeds, or runs that are "
            "larger or longer.",
            ladder.label,
        )
    return fit


def _levels(values: np.ndarray) -> int:
    """Counts the values that differ enough to show a trend."""
    count, level = 0, 0.0
    for value in sorted(values):
        if value > SAME_LEVEL * level:
            count, level = count + 1, value
    return count


def _entry(ladder: Ladder, fit: Fit) -> dict[str, Any]:
    return {
        "label": ladder.label,
        "law": {name: _estimate(x, spread) for (name, x), spread in zip(fit.best._asdict().items(), fit.resamples)},
        "points": [x._asdict() | {"fitted": float(fit.best.loss(x.parameters, x.tokens))} for x in ladder.points],
    }


def _prediction(ladder: Ladder, fit: Fit, planned: Planned) -> dict[str, Any]:
    parameters, tokens = planned.parameters or ladder.parameters_at(str(planned.size)), planned.tokens
    flops = _flops_factor(ladder) * parameters * tokens
    return {
        "parameters": parameters,
        "tokens": tokens,
        "flops": flops,
        "times_largest": flops / max(point.flops for point in ladder.points),
        "loss": _estimate(fit.best.loss(parameters, tokens), fit.run_losses(parameters, tokens)),
    }


def _needed(ladder: Ladder, fit: Fit, loss: float, reference: tuple[Ladder, Fit]) -> dict[str, Any] | None:
    """Describes the cheapest run that reaches a loss, or returns None if the law never does."""
    parameters, tokens = fit.best.cheapest(loss)
    if not np.isfinite(parameters * tokens):
        return None
    flops, spread = _least_flops(ladder, fit, loss)
    needed = {"parameters": float(parameters), "tokens": float(tokens), "flops": _estimate(flops, spread)}
    other, other_spread = _least_flops(*reference, loss)
    if ladder is not reference[0] and np.isfinite(other):
        with np.errstate(invalid="ignore"):  # Both fits drew the same random numbers, so one is taken in reverse.
            ratios = spread / np.resize(other_spread[::-1], len(spread))
        needed["of_first"] = _estimate(flops / other, ratios[~np.isnan(ratios)])
    return needed


def _least_flops(ladder: Ladder, fit: Fit, loss: float) -> list[np.ndarray]:
    """Returns the least FLOPs for a loss under the best law, and under each resample."""
    with np.errstate(over="ignore"):
        return [_flops_factor(ladder) * np.prod(law.cheapest(loss), axis=0) for law in (fit.best, fit.resamples)]


def _flops_factor(ladder: Ladder) -> float:
    """Returns the FLOPs for each parameter and token of the largest run. They are 6, and more with attention."""
    largest = ladder.points[-1]
    return largest.flops / (largest.parameters * largest.tokens)


def _estimate(value: np.ndarray, resamples: np.ndarray) -> dict[str, float | None]:
    """Returns a value with its interval. An unbounded end is None."""
    ends = np.quantile(resamples, INTERVAL, method="nearest") if len(resamples) else (0, math.inf)
    numbers = dict(zip(("value", "least", "most"), map(float, (value, *ends))))
    return {name: x if math.isfinite(x) else None for name, x in numbers.items()}
