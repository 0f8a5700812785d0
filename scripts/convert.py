"""Implements `tnl convert`, which turns a pretrained transformer into a linear hybrid."""

from ..common.errors import ConfigError
from ..common.imports import without_garbage_collection
from ..common.markdown import read_plain
from ..conversion.options import OF_REPORT, is_passed_on
from ..conversion.options import ConvertOptions as Options
from ..eval.options import EvalOptions
from .terminal.options import parse

REPORTS_OWN = ("model", "out", "step", "overwrite")


def main(words: list[str]) -> None:
    words = [word for word in words if not word.startswith(("--local_rank=", "--local-rank="))]  # Launchers add it.
    options = parse(Options, [word for word in words if not is_passed_on(word)])
    of_report = [word.removeprefix(OF_REPORT) for word in words if word.startswith(OF_REPORT)]
    if own := [key for key in REPORTS_OWN if any(word.startswith(f"{key}=") for word in of_report)]:
        raise ConfigError(f"A conversion sets {OF_REPORT}{own[0]} by itself. Leave it out.")
    scores = parse(EvalOptions, [f"model={options.model}", *of_report])
    with without_garbage_collection():
        from ..conversion.pipeline import convert
        from ..conversion.plan import Plan
        from ..training.world import World

    of_runs = [word for word in words if is_passed_on(word) and not word.startswith(OF_REPORT)]
    if report := convert(Plan(options, of_runs, World.find()), scores):
        print(read_plain(report))
        print(f"The student is in {options.out}, and this report in {report}")
