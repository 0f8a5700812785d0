"""Declares the options of `tnl bench experts`."""

from dataclasses import dataclass

from ...common.options import REQUIRED, option


@dataclass
class Options:
    """Times a sublayer of experts beside a dense one and PyTorch's grouped matmuls. On a CPU it takes small sizes."""

    out: str = option(REQUIRED, "the folder for experts.json and experts.md")
