"""Declares the options of `tnl bench kernels`."""

from dataclasses import dataclass

from ...common.options import REQUIRED, between, one_of, option
from ...inference.options import LENGTH

STUDIES = ["cases", "delta", "kda", "gla", "mamba", "lengths", "chunks", "accuracy"]


@dataclass
class Options:
    """Measures our kernels beside their peers. On a CPU it measures the PyTorch paths, at small sizes."""

    out: str = option(REQUIRED, "the folder for kernels.json, kernels.md and the figures")
    studies: list[str] = option(
        STUDIES, "delta, kda, gla and mamba time those ops; chunks needs a GPU", one_of(*STUDIES)
    )
    lengths: list[int] = option([], "sequence lengths for the study `lengths`; by default 1K to 128K", LENGTH)
    heads: int = option(8, "the number of attention heads", between(1, 4096))
    head_size: int = option(128, "the size of each query, key and value", between(1, 4096))
