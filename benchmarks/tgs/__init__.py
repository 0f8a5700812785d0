"""Declares the options of `tnl bench tgs`."""

from dataclasses import dataclass

from ...common.options import NOT_NEGATIVE, REQUIRED, at_least, option
from ...inference.options import LENGTH


@dataclass
class Options:
    """Times whole training steps. The same command again measures only what is missing.

    Keys with a dot, such as train.memory_limit_gib=78, go to every model's training config.
    """

    out: str = option(REQUIRED, "the folder for tgs.json, tgs.md and tgs.png")
    models: list[str] = option(
        [], "presets, with any of +lightning1, +cudnn and +fp8; by default the paper's nine, and six in FP8"
    )
    lengths: list[int] = option([], "by default the paper's nine, 1,024 to 94,208", LENGTH)
    tokens: int | None = option(None, "tokens per step and GPU; by default 94,208, or 4,096 on a CPU", LENGTH)
    steps: int = option(2, "time at least this many steps at each point; 1 is faster for slow models", at_least(1))
    seconds: float = option(1.5, "time each point for at least this long", NOT_NEGATIVE)

    def rows(self, length: int) -> int:
        """Returns how many sequences of that length a GPU has in a step."""
        return max(1, (self.tokens or 0) // length)
