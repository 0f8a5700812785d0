"""`tnl plan`: forecasts a run's memory, time and disk, with no GPU and no corpus."""

from dataclasses import dataclass

from ....common.options import between, one_of, option


@dataclass
class PlanOptions:
    """Works out what a run will take, with no GPU and no corpus. Any other key is one of `tnl train`."""

    gpus: int = option(8, "in all", between(1, 2**20))
    card: str = option("h100", "the GPU model", one_of("a100-40", "a100", "h100", "h200", "b200"))
    tgs: float | None = option(None, "one GPU's speed, if you have measured it", between(1e-3, 1e9))
    node_ranks: int = option(8, "the GPUs in a node", between(1, 4096))
    links: int = option(8, "from a node to the others", between(1, 4096))
    link_gbit: float = option(400.0, "the Gb/s of each", between(1e-3, 1e9))
    json: bool = option(False, "print the figures as JSON")
