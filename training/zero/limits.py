"""What DeepSpeed's optimizers can do and what they cost, at each stage and precision."""

from ...configs.schema import Parallel
from ..hardware import DTYPES

FP32_BYTES = 4
GATHERED_VALUES = 1_000_000_000  # the most weights that ZeRO-3 keeps whole on a rank, beside the block in use


def has_plain_optimizer(stage: int, precision: str) -> bool:
    """Whether DeepSpeed uses PyTorch's optimizer as it is, with no wrapper that keeps master weights or shards."""
    return stage == 0 and precision == "fp32"


def accumulates_locally(stage: int, precision: str) -> bool:
    """Whether a rank adds up its gradients in an fp32 buffer of its own, and sends them once a step."""
    return stage == 1 and precision != "fp32"


def can_compile(parallel: Parallel) -> bool:
    """Whether compiled blocks are safe. They race with DeepSpeed's own overlapped sums."""
    return not parallel.overlap_communication


def state_bytes(parameters: int, parallel: Parallel, precision: str, ranks: int) -> float:
    """What one rank holds with AdamW: the weights, their gradients and the optimizer's state."""
    stage = parallel.zero_stage
    sharing = parallel.sharing_ranks(ranks)

    def share(sharded_from_stage: int) -> float:
        return parameters / sharing if stage >= sharded_from_stage else parameters

    moments = 2 * FP32_BYTES
    master_weight = 0 if has_plain_optimizer(stage, precision) else FP32_BYTES
    copied_gradient = (
        0 if accumulates_locally(stage, precision) and ranks == 1 else FP32_BYTES
    )  # on its way to the update
    gathered = min(parameters, GATHERED_VALUES) if stage == 3 and sharing > 1 else 0
    weights = DTYPES[precision].itemsize * (share(3) + gathered)
    return (moments + master_weight + copied_gradient) * share(1) + FP32_BYTES * share(2) + weights
