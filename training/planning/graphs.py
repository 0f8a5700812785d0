"""Decides whether a run replays its passes as a CUDA graph."""

from ...common.errors import ConfigError
from ...configs.schema import Config
from ...kernels.backend import resolve_backend
from ...model.stack import components_of
from ..hardware import DTYPES
from ..objectives.registry import find_objective
from ..world import World
from ..zero import accumulates_locally
from .memory import budget_gib, peak_gib, validation_gib

# The tokens of a micro-batch, at a width of 1,024, from which a layer keeps an H200 busy for longer than a slow host.
BUSY_TOKENS = {"bf16": 49_152, "fp8": 131_072}
GRAPH_MEMORY = 1.1  # times the passes' own peak, because a graph cannot give memory back


def uses_graph(config: Config, world: World) -> bool:
    """For a config in which all else is chosen."""
    asked = config.train.cuda_graph
    if asked and not config.run.dry and (obstacle := _obstacle(config, world)):
        raise ConfigError(f"train.cuda_graph=true cannot work, because {obstacle}. Set train.cuda_graph=null.")
    return why_no_graph(config, world) is None if asked is None else asked


def why_no_graph(config: Config, world: World) -> str | None:
    """Why the run would not choose one by itself."""
    train = config.train
    if obstacle := _obstacle(config, world):
        return obstacle
    tokens = (train.micro_batch_size or 1) * train.seq_len
    if tokens * (config.model.hidden_size / 1024) ** 2 > BUSY_TOKENS[train.precision]:
        return "the micro-batch keeps the GPU busy"
    needed = GRAPH_MEMORY * peak_gib(config.model, train, config.parallel, world.size)[train.recompute]
    if needed + validation_gib(config.model, tokens) > budget_gib(train.memory_limit_gib, world.device):
        return "memory is short"
    return None


def _obstacle(config: Config, world: World) -> str | None:
    train, parallel = config.train, config.parallel
    if not world.on_gpu:
        return "there is no GPU"
    if not accumulates_locally(parallel.zero_stage, train.precision):
        return "it needs ZeRO-1 in bf16 or FP8"
    if parallel.sequence > 1 or (train.segment_len or train.seq_len) < train.seq_len:
        return "the sequences pass in slices"
    if resolve_backend(config.model.backend, world.device, DTYPES[train.precision]) == "torch":
        return "the PyTorch kernels make the host wait"
    if not find_objective(config.objective.kind).can_replay:
        return f"the objective {config.objective.kind} does not say that it can be replayed"
    for name, component in components_of(config.model).items():
        if not component.can_replay(config.model):
            return f"the layer {name} does not say that it can be replayed"
    return None
