"""Implements `tnl eval`, which scores a model."""

import time
from pathlib import Path

from ..common.errors import ConfigError
from ..common.imports import without_garbage_collection
from ..common.markdown import unescape
from ..common.paths import output_folder
from ..eval.options import EvalOptions as Options
from .terminal.options import parse


def main(words: list[str]) -> None:
    options = parse(Options, words)
    if bool(options.needle) != bool(options.haystack):
        raise ConfigError("Needle retrieval takes both needle=[LENGTH,...] and haystack=FILE. Add the other.")
    if not (options.data or options.passkey or options.needle or options.tasks):
        raise ConfigError(
            "Say what to score: data=[FILE,...], passkey=[LENGTH,...], needle=[LENGTH,...] or tasks=[NAME,...]."
        )
    if not options.depths:
        raise ConfigError("depths is empty. List numbers between 0 and 1.")
    default_out = f"runs/eval-{Path(options.model).name[:50]}-{time.strftime('%Y%m%d-%H%M%S')}"
    out = output_folder(options.out or default_out, "out")
    with without_garbage_collection():
        from ..eval.reports.scores import RESULTS, tables
        from ..eval.scoring.evaluation import evaluate
        from ..eval.scoring.series import SERIES, evaluate_series, series_table

    if ((out / RESULTS).exists() or (out / SERIES).exists()) and not options.overwrite:
        raise ConfigError(f"{out} holds results already. Set another out, or overwrite=true to replace them.")
    report = series_table(evaluate_series(options, out)) if options.step == "all" else tables(evaluate(options, out))
    print(unescape(report))
    print(f"The results are in {out}")
