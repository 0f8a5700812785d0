"""Implements `tnl compare`, which draws the losses of several runs."""

from dataclasses import dataclass

from ..common.errors import ConfigError
from ..common.markdown import read_plain
from ..common.options import between, option
from ..common.paths import output_folder, user_path
from .terminal.options import parse

LOSS = between(0, 1e6)


@dataclass
class Options:
    """`tnl compare RUN_DIR...` draws validation loss against tokens, FLOPs and time, and joins the seeds of a run.

    Given the folders of `tnl eval` instead, it tabulates their scores and draws their losses by position.
    """

    out: str = option("comparison", "the folder for compare.json, compare.md and compare.png")
    best: str | None = option(None, "a swept key, such as optimizer.lr: keep each run's best value, and list the rest")
    loss: list[float] = option([], "say what each run needed to reach these; by default the worst final loss", LOSS)


def main(words: list[str]) -> None:
    keyed = [word for word in words if word.startswith(("out=", "best=", "loss=", "-"))]  # a sweep's folders have = too
    options = parse(Options, keyed)
    runs = [user_path(word, "RUN_DIR") for word in words if word not in keyed]
    out = output_folder(options.out, "out")
    if not runs:
        raise ConfigError("Name the folders of runs: `tnl compare runs/a runs/b`.")
    from ..eval.comparison import compare
    from ..eval.scored_models import compare_scored_models, holds_scores

    if not holds_scores(runs[0]):
        compare(runs, out, options.best, options.loss)
    elif options.best or options.loss:
        raise ConfigError(f"best and loss are for runs, and {runs[0]} holds the scores of `tnl eval`. Leave them out.")
    else:
        compare_scored_models(runs, out)
    print(read_plain(out / "compare.md"))
    if (out / "compare.png").exists():
        print(f"The figure is {out / 'compare.png'}")
