"""Declares the options of `tnl bench scan`."""

from dataclasses import dataclass

from ...common.options import REQUIRED, option


@dataclass
class Options:
    """Measures `linear_scan` beside a copy. On a CPU it measures the PyTorch path, at small sizes."""

    out: str = option(REQUIRED, "the folder for scan.json and scan.md")
