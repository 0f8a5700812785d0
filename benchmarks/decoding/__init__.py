"""Declares the options of `tnl bench decoding`."""

from dataclasses import dataclass

from ...common.options import REQUIRED, between, option
from ...inference.options import BATCH, LENGTH


@dataclass
class Options:
    """Measures the decoder's time per token and the state's size, by the batch and by the prompt's length."""

    out: str = option(REQUIRED, "the folder for decoding.json and decoding.md")
    models: list[str] = option([], "presets; by default tnl_0.4b and llama_0.4b, or tiny on a CPU")
    lengths: list[int] = option([], "prompt lengths; by default 100 and 100,000, or 256 and 4,096 on a CPU", LENGTH)
    tokens: int = option(64, "how many tokens to time after each prompt", between(2, 100_000))
    batches: list[int] = option([], "batch sizes; by default 1 and 64, or 1 and 8 on a CPU", BATCH)
