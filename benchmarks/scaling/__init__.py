"""Declares the options of `tnl bench scaling`."""

from dataclasses import dataclass

from ...common.options import REQUIRED, between, option
from ...inference.options import LENGTH

SPEED = between(1e-3, 1e9)


@dataclass
class Options:
    """TGS by the number of ranks. Under a launcher it measures that number. Alone, it measures one and predicts more.

    Each command adds to the results in out. Keys with a dot, such as parallel.zero_stage=3, go to the training config.
    """

    out: str = option(REQUIRED, "the folder for scaling.json, scaling.md and scaling.png")
    model: str | None = option(None, "a preset; by default tnl_1b, or tnl_tiny when measuring a CPU")
    length: int | None = option(None, "the sequence length; by default 2,048, or 64 when measuring a CPU", LENGTH)
    batch: int = option(512, "sequences in a step, over all ranks", between(1, 2**16))
    steps: int = option(3, "how many steps to time", between(1, 10_000))
    ranks: list[int] = option([8, 16, 32, 64], "the numbers of ranks to predict for", between(2, 4096))
    tgs: float | None = option(None, "predict from this speed of one GPU, and measure nothing", SPEED)
    node_ranks: int = option(8, "for a prediction: the GPUs in a node", between(1, 4096))
    inside_gbyte: float = option(450.0, "the GB/s from a GPU to the others of its node", SPEED)
    links: int = option(8, "the network links from a node to the others", between(1, 4096))
    link_gbit: float = option(400.0, "the Gb/s of each link", SPEED)
    efficiency: float = option(0.8, "the fraction of those bandwidths that collectives reach", between(0.01, 1))
    hop_microseconds: float = option(5.0, "the latency from one rank to the next", between(0, 1e6))
