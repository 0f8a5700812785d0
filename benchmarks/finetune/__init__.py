"""Declares the options of `tnl bench finetune`."""

from dataclasses import dataclass

from ...common.options import REQUIRED, option


@dataclass
class Options:
    """Times a fine-tuning step of transformers' Qwen3.5 0.8B on tnl's kernels, and on fla-core's if it is installed.

    On a CPU it times a tiny model beside transformers' own PyTorch code.
    """

    out: str = option(REQUIRED, "the folder for finetune.json and finetune.md")
