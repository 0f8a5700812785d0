"""Predicts what a step sends between GPUs and how long it waits for that, for `tnl plan` and `tnl bench scaling`."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ....configs.schema import Config, recompute_levels
from ....model.decoding.slots import Slots
from ....model.modeling import TnlForCausalLM
from ...hardware import DTYPES
from ...zero import GATHERED_VALUES
from .work import micro_batches

BACKWARD_SHARE = 2 / 3  # of a micro-batch's time
LATE_SHARE = 0.14  # of the gradients: the embedding's and the first block's, which are sent after the backward pass
FP32_BYTES = 4


class Collective(NamedTuple):
    kind: str
    ranks: range
    size: float  # the bytes of the whole tensor or, in an all-to-all, of one rank's input
    calls: int = 1  # in a step
    overlaps: bool = False  # with the step's last backward pass

    @property
    def sent(self) -> float:
        """The bytes that one rank sends in one call, with a ring algorithm."""
        return (2 if self.kind == "all-reduce" else 1) * self.size * (len(self.ranks) - 1) / len(self.ranks)


@dataclass(frozen=True)
class Network:
    node_ranks: int  # GPUs in a node
    links: int  # from a node to the others
    link_gbit: float  # each link's bandwidth in Gb/s, in one direction
    inside_gbyte: float  # from one GPU to the others of its node, in GB/s
    efficiency: float = 0.8  # the fraction of those bandwidths that a large collective reaches
    hop_microseconds: float = 5.0

    def seconds(self, collective: Collective) -> float:
        """Returns the time of one call, while all other groups of ranks make theirs."""
        ranks = len(collective.ranks)
        by_node = Counter(rank // self.node_ranks for rank in collective.ranks)
        bandwidth = self.inside_gbyte * 1e9
        if len(by_node) > 1:
            # A ring leaves a node once, over the links of all its ranks there. In an all-to-all each rank has its own.
            senders = 1 if collective.kind == "all-to-all" else max(by_node.values())
            bandwidth = min(bandwidth, self.links * self.link_gbit * 1e9 / 8 * senders / self.node_ranks)
        hops = {"all-to-all": 1, "all-reduce": 2 * math.ceil(math.log2(ranks))}.get(collective.kind, ranks - 1)
        return collective.sent / (self.efficiency * bandwidth) + hops * self.hop_microseconds * 1e-6

    def waiting_seconds(self, collectives: list[Collective], micro_batch_seconds: float) -> float:
        """Returns how much longer a step takes than its computation alone."""
        waiting = 0.0
        for collective in collectives:
            seconds = collective.calls * self.seconds(collective)
            hidden = min((1 - LATE_SHARE) * seconds, BACKWARD_SHARE * micro_batch_seconds) if collective.overlaps else 0
            waiting += seconds - hidden
        return waiting


def step_collectives(config: Config, model: TnlForCausalLM, ranks: int) -> list[Collective]:
    """Lists the large collectives of rank 0 in one step. `model` may be on the meta device."""
    parallel, passes = config.parallel, micro_batches(config, ranks)
    if parallel.experts == 1:
        collectives = _zero_collectives(config, model.num_parameters(), range(ranks), passes)
    else:  # The gradients are then reduced after the last backward pass.
        routed, same_experts = model.routed_parameters(), range(0, ranks, parallel.experts)
        of_zero = [
            *_zero_collectives(config, model.num_parameters() - routed, range(ranks), passes),
            *_zero_collectives(config, routed // parallel.experts, same_experts, passes),
        ]
        collectives = [*(x._replace(overlaps=False) for x in of_zero), *_token_exchanges(config, model, passes)]
    if parallel.sequence > 1:  # the ranks of a sequence exchange each layer's state, or its window of keys and values
        rows, length = config.train.micro_batch_size or 1, config.train.seq_len
        states = Slots.empty(list(model.model.layers), rows, length, torch.device("meta")).states
        for state, level in zip(states, recompute_levels(config.train.recompute, len(states))):
            calls = passes * (3 if level == "full" else 2)
            size = parallel.sequence * sum(x.nbytes for x in state)
            collectives.append(Collective("all-gather", range(parallel.sequence), size, calls))
    return [collective for collective in collectives if len(collective.ranks) > 1]


def _zero_collectives(config: Config, parameters: int, ranks: range, passes: int) -> list[Collective]:
    """Lists what ZeRO sends for parameters that these ranks have in common."""
    parallel = config.parallel
    shards = ranks[: parallel.sharing_ranks(len(ranks))]
    weights = parameters * DTYPES[config.train.precision].itemsize
    gradients = parameters * DTYPES[parallel.gradient_precision].itemsize
    gather, scatter = Collective("all-gather", shards, weights), Collective("reduce-scatter", shards, gradients)
    between_copies = Collective("all-reduce", ranks[:: len(shards)], gradients / len(shards))
    to_owners = Collective("all-to-all", shards, gradients / len(shards))  # each rank has summed a chunk of each bucket
    gathers = 1 if parameters <= GATHERED_VALUES else 2 * passes  # at ZeRO-3, a small model stays gathered
    collectives = {
        0: [between_copies],
        1: [scatter._replace(overlaps=True), to_owners, gather],
        2: [Collective("all-reduce", shards, gradients, passes), gather],
        3: [scatter._replace(calls=passes), gather._replace(calls=gathers), between_copies._replace(overlaps=True)],
    }[parallel.zero_stage]
    if parallel.zero_stage == 3 and config.optimizer.kind == "muon":  # each matrix goes to one rank and back
        collectives.append(Collective("all-to-all", shards, FP32_BYTES * parameters / len(shards), calls=2))
    return collectives


def _token_exchanges(config: Config, model: TnlForCausalLM, passes: int) -> list[Collective]:
    """Lists each layer's all-to-alls to the experts and back, if tokens choose their experts uniformly."""
    train, sharing = config.train, config.parallel.experts
    experts, active = config.model.experts, config.model.active_experts
    visits = sharing * (1 - math.comb(experts - experts // sharing, active) / math.comb(experts, active))  # of a token
    tokens = (train.micro_batch_size or 1) * train.seq_len / config.parallel.sequence
    size = tokens * visits * config.model.hidden_size * DTYPES[train.precision].itemsize
    blocks = model.model.layers
    repeating = (
        ("full",) if train.fused or train.precision == "fp8" else ("mlp", "full")
    )  # These send the tokens again.
    return [
        Collective("all-to-all", range(sharing), size, calls=passes * (5 if level in repeating else 4))
        for block, level in zip(blocks, recompute_levels(train.recompute, len(blocks)))
        if block.mlp.routed_parameters()
    ]
