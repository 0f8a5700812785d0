"""Chooses how much each block recomputes, so that a run fills the memory that it has."""

import logging
from dataclasses import replace

from ...configs.schema import RECOMPUTE_LEVELS, Config, recompute_levels
from ..objectives.registry import objective_gib
from ..world import World
from .graphs import budget_with_graph, relies_on_graph
from .memory import budget_gib, peak_estimator

log = logging.getLogger(__name__)

MARGIN = 0.02  # This share of the memory stays free, because the estimate can be that much too low.


def choose_recomputation(config: Config, world: World) -> str:
    """Returns `train.recompute`. For auto, it is the fastest choice that fits in memory, or else full.

    That is the fastest level which fits, in as few of the first blocks as need it. The others get the level before it.
    """
    train = config.train
    if train.recompute != "auto":
        return train.recompute
    budget = budget_gib(train.memory_limit_gib, world.device, config.run.dry) - objective_gib(config, world)
    peak = peak_estimator(config.model, train, config.parallel, world.size)
    lean = next((level for level in RECOMPUTE_LEVELS if peak(level) <= (1 - MARGIN) * budget), "full")
    if lean == RECOMPUTE_LEVELS[0]:
        return lean
    # Of levels that take the same memory, such as none and elementwise when fused, this finds the fastest.
    fast = min(RECOMPUTE_LEVELS[: RECOMPUTE_LEVELS.index(lean)], key=peak)
    if relies_on_graph(config, world) and (train.cuda_graph or peak(lean) <= budget_with_graph(config, budget)):
        budget = budget_with_graph(config, budget)
    mixtures = (f"{lean}:{count}+{fast}" for count in range(1, config.model.num_hidden_layers))
    return next((mixture for mixture in mixtures if peak(mixture) <= (1 - MARGIN) * budget), lean)


def with_common_recomputation(config: Config, world: World) -> Config:
    """Gives all ranks the choice that needs the least memory among theirs. All ranks call it together.

    A block that runs again repeats its collectives, so ranks that recomputed different blocks would wait for ever.
    """
    choices = world.on_all(lambda: config.train.recompute)

    def leanness(choice: str) -> list[int]:
        levels = recompute_levels(choice, config.model.num_hidden_layers)
        return sorted(map(RECOMPUTE_LEVELS.index, levels), reverse=True)

    common = max(choices, key=leanness)
    if common != config.train.recompute:
        log.warning("All ranks use train.recompute=%s, which rank %d needs.", common, choices.index(common))
    return replace(config, train=replace(config.train, recompute=common))
