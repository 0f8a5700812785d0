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

# From this many tokens in a micro-batch, at a width of 1,024, a layer takes an H200 longer than a slow CPU's launches.
BUSY_TOKENS = {"bf16": 49_152, "fp8": 131_072}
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
