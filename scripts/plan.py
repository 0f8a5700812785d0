"""Implements `tnl plan`, which forecasts a run's steps, memory, time and disk."""

import json
from dataclasses import asdict

from ..common.imports import without_garbage_collection
from ..configs.catalogue import preset_names
from ..configs.load import compose
from ..training.planning.forecast import PlanOptions as Options
from .terminal.options import parse


def main(words: list[str]) -> None:
    overrides = [word for word in words if _is_of_training(word)]
    options = parse(Options, [word for word in words if word not in overrides])
    with without_garbage_collection():
        asked = compose(overrides, ranks=options.gpus)
        from ..training.planning.forecast.forecast import as_on_cluster, forecast
        from ..training.planning.forecast.report import describe, grounds

    config = as_on_cluster(asked, options)
    plan = forecast(config, options)
    if options.json:
        print(json.dumps(asdict(plan) | {"grounds": grounds(plan, config, options)}, indent=1))
    else:
        print(describe(plan, config, options))


def _is_of_training(word: str) -> bool:
    key = word.partition("=")[0]
    return "." in key or key in preset_names()
