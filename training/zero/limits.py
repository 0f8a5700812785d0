"""Describes what DeepSpeed's optimizers can do and how much memory they take, at each ZeRO stage and precision."""

from ...configs.schema import Parallel
from ..hardware import DTYPES

FP32_BYTES = 4
GATHERED_VALUES = 1_000_000_000  # ZeRO-3 keeps up to this many parameters gathered, besides the block in use.


def has_plain_optimizer(stage: int, precision: str) -> bool:
    """Returns whether DeepSpeed uses the PyTorch optimizer directly, without master weights or sharding."""
    return stage == 0 and precision == "fp32"


def accumulates_locally(stage: int, precision: str) -> bool:
    """Returns whether each rank accumulates gradients in its own fp32 buffer, and reduces them once per step."""
    return stage == 1 and precision != "fp32"


def can_compile(parallel: Parallel) -> bool:
    """Returns whether compiled blocks are safe. They race with DeepSpeed's overlapped gradient reduction."""
    return not parallel.overlap_communication


def state_bytes(parameters: int, parallel: Parallel, precision: str, ranks: int, routed: int = 0) -> float:
    """Returns one rank's bytes of weights, gradients and AdamW state. `routed` of the parameters are experts'."""
    stage = parallel.zero_stage
    sharing = parallel.sharing_ranks(ranks)
    held = parameters - routed + routed / parallel.experts

    def per_rank(sharded_from_stage: int) -> float:
        return parameters / sharing if stage >= sharded_from_stage else held

    moments = 2 * FP32_BYTES
    master_weight = 0 if has_plain_optimizer(stage, precision) else FP32_BYTES
    copied_gradient = 0 if accumulates_locally(stage, precision) and ranks == 1 else FP32_BYTES
    gathered = min(held, GATHERED_VALUES) if stage == 3 and sharing > 1 else 0
    weights = DTYPES[precision].itemsize * (per_rank(3) + gathered)
    return (moments + master_weight + copied_gradient) * per_rank(1) + FP32_BYTES * per_rank(2) + weights
