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
    _check(options)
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


def _check(options: Options) -> None:
    """Refuses options that lack another one."""
    if options.haystack_lengths and not options.haystack:
        others = ", or pick ruler_tasks that need none" if not options.needle + options.unseen_needle else ""
        raise ConfigError(f"Needles are hidden in real text. Name it with haystack=FILE{others}.")
    if options.haystack and not (options.haystack_lengths or options.ruler):
        raise ConfigError("haystack has no effect without needle=[LENGTH,...], unseen_needle or ruler. Add one.")
    if options.ruler_tasks and not options.ruler:
        raise ConfigError("ruler_tasks has no effect without ruler=[LENGTH,...]. Add that.")
    if options.context and not (options.data and len(options.context_ranges) > 1):
        raise ConfigError("context takes data=[FILE,...] and two or more ranges, as in context=[2K-4K,8K-32K].")
    if not (options.data or options.passkey or options.haystack_lengths or options.ruler or options.tasks):
        raise ConfigError(
            "Say what to score: data=[FILE,...], tasks=[NAME,...], or the lengths of passkey, needle or ruler."
        )
    if not options.depths:
        raise ConfigError("depths is empty. List numbers between 0 and 1.")
