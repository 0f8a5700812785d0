"""Decides whether a run replays its passes as a CUDA graph."""

from ...common.errors import ConfigError
from ...configs.schema import Config
from ...kernels.backend import resolve_backend
from ...model.stack import components_of
from ..hardware import DTYPES
from ..objectives.registry import find_objective, objective_gib
from ..world import World
from ..zero import accumulates_locally
from .memory import budget_gib, peak_gib, validation_gib

# From this many tokens in a micro-batch, at a width of 1,024, a layer takes an H200 longer than a slow CPU's launches.
BUSY_TOKENS = {"unfused": 49_152, "bf16": 81_920, "fp8": 131_072}
IDLE_LOAD = 0.5  # Up to this share of those tokens, the GPU would wait for a fast CPU too.
GRAPH_MEMORY = 1.1  # A graph takes this multiple of the eager peak, because it cannot free memory.


def uses_graph(config: Config, world: World) -> bool:
    """Tells whether a run uses a CUDA graph. All other settings of the config must be resolved."""
    asked = config.train.cuda_graph
    if asked and not config.run.dry and (obstacle := _obstacle(config, world)):
        raise ConfigError(f"train.cuda_graph=true cannot work, because {obstacle}. Set train.cuda_graph=null.")
    return why_no_graph(config, world) is None if asked is None else asked


def why_no_graph(config: Config, world: World) -> str | None:
    """Returns why a run would not use a CUDA graph by default, or None if it would."""
    train = config.train
    if obstacle := _obstacle(config, world):
        return obstacle
    if _load(config) > 1:
        return "the micro-batch keeps the GPU busy"
    needed = peak_gib(config.model, train, config.parallel, world.size)[train.recompute]
    budget = budget_gib(train.memory_limit_gib, world.device) - objective_gib(config, world)
    if needed > budget_with_graph(config, budget):
        return "memory is short"
    return None


def budget_with_graph(config: Config, budget: float) -> float:
    """Returns the largest eager peak that leaves room for a graph, and for validation, in a budget of so many GiB."""
    return (budget - validation_gib(config.model, _tokens(config))) / GRAPH_MEMORY


def relies_on_graph(config: Config, world: World) -> bool:
    """Tells whether a graph is worth more to a run than the memory that it takes."""
    if config.train.cuda_graph is not None:
        return config.train.cuda_graph
    return _obstacle_in_config(config, world) is None and _load(config) <= IDLE_LOAD


def _tokens(config: Config) -> int:
    return (config.train.micro_batch_size or 1) * config.train.seq_len


def _load(config: Config) -> float:
    """Returns how long a layer takes the GPU, relative to a slow CPU's launches."""
    train = config.train
    busy = BUSY_TOKENS[train.precision if train.fused or train.precision == "fp8" else "unfused"]
    return _tokens(config) * (config.model.hidden_size / 1024) ** 2 / busy


def _obstacle(config: Config, world: World) -> str | None:
    if not world.on_gpu:
        return "there is no GPU"
    if resolve_backend(config.model.backend, world.device, DTYPES[config.train.precision]) == "torch":
        return "the PyTorch kernels make the host wait"
    return _obstacle_in_config(config, world)


def _obstacle_in_config(config: Config, world: World) -> str | None:
    train, parallel = config.train, config.parallel
    if not accumulates_locally(parallel.zero_stage, train.precision):
        return "it needs ZeRO-1 in bf16 or FP8"
    if parallel.sequence > 1 or (train.segment_len or train.seq_len) < train.seq_len:
        return "the sequences pass in slices"
    if parallel.experts > 1:
        return "the experts lie on several ranks"
    if obstacle := find_objective(config.objective.kind).why_no_replay(config, world):
        return obstacle
    for name, component in components_of(config.model).items():
        if not component.can_replay(config.model):
            return f"the layer {name} does not say that it can be replayed"
    return None
