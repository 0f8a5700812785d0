"""Implements `tnl bench`, which runs one of the benchmarks."""

import importlib
import os

from ..common.errors import ConfigError
from ..common.markdown import read_plain
from ..common.paths import output_folder
from ..inference.options import require_server
from .terminal.options import parse

BENCHMARKS = {
    "tgs": "tokens per GPU per second of whole training steps, by model and length",
    "scaling": "the same by the number of ranks: measured on a cluster, or predicted without one",
    "kernels": "the attention kernel beside its peers",
    "experts": "a sublayer of experts beside a dense one and PyTorch's grouped matmuls",
    "scan": "the linear scan beside a copy",
    "finetune": "a step of transformers' Qwen3.5 on our kernels and on fla-core's",
    "decoding": "time per generated token, and the state's size",
    "serving": "the server under load, and a second question about a long document",
    "data": "tokenising and loading",
}
TRAINING = ("tgs", "scaling")  # These benchmarks also take keys of the training config.


def main(words: list[str]) -> None:
    # DeepSpeed's launcher adds --local_rank.
    name, *words = [word for word in words if not word.startswith("--local_rank=")] or [""]
    listing = "".join(f"\n  {key:10}{purpose}" for key, purpose in BENCHMARKS.items())
    usage = f"usage: tnl bench NAME out=DIR\n{listing}"
    if name in ("-h", "--help"):
        return print(usage)
    if name not in BENCHMARKS:
        raise ConfigError(f"Name a benchmark.\n\n{usage}")
    overrides = [word for word in words if name in TRAINING and "." in word.partition("=")[0]]
    options = parse(importlib.import_module(f"tnl.benchmarks.{name}").Options, [x for x in words if x not in overrides])
    out = output_folder(options.out, "out")
    if name == "serving":
        require_server()
    importlib.import_module(f"tnl.benchmarks.{name}.measure").run(options, out, *overrides)
    if os.environ.get("RANK", "0") == "0":
        print(f"\n{read_plain(out / f'{name}.md')}\nThe results are in {out}")
