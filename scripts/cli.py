"""The `tnl` command."""

import importlib
import io
import sys

from ..common.errors import ConfigError
from .terminal.errors import plain_errors

VERBS = {
    "plan": "work out a run's steps, memory, hours and disk, with no GPU and no corpus",
    "train": "train a model, or resume a run",
    "convert": "turn a pretrained transformer into a linear hybrid",
    "tokenizer": "train a byte-level BPE tokenizer, with chat tokens",
    "prepare": "write text, conversations or token ids as shards",
    "export": "save a checkpoint as a HuggingFace model",
    "generate": "continue a prompt or a file of them, or chat",
    "serve": "answer requests in OpenAI's format",
    "eval": "score a model: perplexity, passkey retrieval, lm-evaluation-harness",
    "batch": "show the text of a run's step, and replay its loss",
    "compare": "draw the validation losses of several runs, or tabulate the scores of several models",
    "fit": "fit a scaling law to finished runs, and predict the loss of a larger one",
    "bench": "measure the speed of training, the kernels, the scan, decoding, serving or data",
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may lack Unicode.
    verb, *words = sys.argv[1:] or ["--help"]
    with plain_errors():
        _run(verb, words)


def _run(verb: str, words: list[str]) -> None:
    if verb not in VERBS:
        listing = "".join(f"\n  {name:11}{purpose}" for name, purpose in VERBS.items())
        usage = f"usage: tnl VERB [key=value ...]\n{listing}\n\n`tnl VERB --help` lists a verb's keys."
        if verb not in ("-h", "--help"):
            raise ConfigError(f"There is no verb {verb!r}.\n\n{usage}")
        print(usage)
    else:
        importlib.import_module(f"{__package__}.{verb}").main(words)


if __name__ == "__main__":
    main()
