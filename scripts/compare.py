"""`tnl compare`."""

from dataclasses import dataclass
from pathlib import Path

from ..configs.schema import ConfigError
from .options import parse


@dataclass
class Options:
    """`tnl compare RUN_DIR...` draws validation loss against tokens and time. Seeds of one run are joined."""

    out: str = "comparison"  # the folder for compare.md and compare.png


def main(words: list[str]) -> None:
    keyed = [word for word in words if word.startswith(("out=", "-"))]  # a sweep's folders have = in their names
    out, runs = Path(parse(Options, keyed).out).expanduser(), [Path(w).expanduser() for w in words if w not in keyed]
    if not runs:
        raise ConfigError("Name the folders of runs: `tnl compare runs/a runs/b`.")
    from ..eval.comparison import compare

    compare(runs, out)
    print(f"{(out / 'compare.md').read_text()}\nThe figure is {out / 'compare.png'}")
