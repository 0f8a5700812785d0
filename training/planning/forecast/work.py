"""Estimates one rank's step time from four kinds of work, whose costs were fitted to measurements."""

from typing import NamedTuple

from torch import nn

from ....configs.schema import Config, recompute_levels
from ....model.modeling import TnlForCausalLM
from .gpus import MEASURED, GpuSpec


class Work(NamedTuple):
    """The amount of each kind of work in a step, or the seconds that a unit of each takes."""

    matmuls: float  # FLOPs of the linear layers, and of mixers with a fixed cost
    attention: float  # FLOPs that grow with the context
    channels: float  # values of the residual stream that pass a block. Norms, gates and states all scale with them
    weights: float  # that are updated, or get a gradient


# On the `MEASURED` GPU: least squares on the relative errors of TNL and LLaMA at 0.4B and 3B, in docs/results/tgs.json.
SECONDS_A_UNIT = {
    "bf16": Work(matmuls=1.30e-15, attention=3.05e-15, channels=2.09e-11, weights=3.23e-11),
    "fp8": Work(matmuls=6.60e-16, attention=3.05e-15, channels=2.03e-11, weights=3.23e-11),
}
BANDWIDTH_SHARE = 0.5  # An H100 beside an H200 shows that at most this share of the other work depends on bandwidth.
PASSES = 3  # a backward pass counts as two forward ones
ATTENTION_PASSES = 3.5  # its backward pass recomputes the scores
# Gathering and combining one choice's row, as a share of a block's `channels`: by the bytes that it moves, not fitted.
ROW_SHARE = 0.1
# By the bytes that they move. The benchmark has one micro-batch in a step, so it cannot tell the two apart.
GRADIENT_SHARE, UPDATE_SHARE = 0.25, 0.75


def work_of(config: Config, model: TnlForCausalLM, ranks: int) -> Work:
    """Counts the work of one rank's step, for a resolved config and one document in each row."""
    train = config.train
    tokens = train.batch_size * train.seq_len / ranks
    blocks = model.model.layers
    fixed = model.flops_per_token(context=0) / PASSES
    growing = model.flops_per_token(context=train.seq_len / 2) / PASSES - fixed
    in_blocks = fixed - _flops(model.lm_head)

    # Segments before the last run once more, to find the states at the cuts.
    again = 1 - min((train.segment_len or train.seq_len) / train.seq_len, 1)
    levels = recompute_levels(train.recompute, len(blocks))
    again += levels.count("full") / len(blocks)
    # The last of a GLU's three matrices is not applied again.
    mlp_again = sum(2 * block.mlp.flops_per_token() / 3 for block, level in zip(blocks, levels) if level == "mlp")
    held = model.num_parameters() - model.routed_parameters() * (1 - 1 / config.parallel.experts)
    experts = sum(block.mlp.routed_parameters() > 0 for block in blocks)
    copies = experts * (config.model.active_experts + bool(config.model.shared_experts)) * ROW_SHARE
    updated = UPDATE_SHARE / config.parallel.sharing_ranks(ranks)
    return Work(
        matmuls=tokens * (PASSES * fixed + again * in_blocks + mlp_again),
        attention=tokens * (ATTENTION_PASSES + again) * growing,
        channels=tokens * (PASSES + again) * (len(blocks) + copies) * config.model.hidden_size,
        weights=held * GRADIENT_SHARE * micro_batches(config, ranks) + model.num_parameters() * updated,
    )


def work_seconds(work: Work, precision: str, gpu: GpuSpec) -> float:
    """Converts work to seconds. On another GPU, the parts scale with its peak FLOP/s or with its bandwidth."""
    costs = SECONDS_A_UNIT[precision]
    arithmetic = work.matmuls * costs.matmuls + work.attention * costs.attention
    other = work.channels * costs.channels + work.weights * costs.weights
    arithmetic, traffic = arithmetic + (1 - BANDWIDTH_SHARE) * other, BANDWIDTH_SHARE * other
    return arithmetic * MEASURED.tflops / gpu.tflops + traffic * MEASURED.memory_tbyte / gpu.memory_tbyte


def micro_batches(config: Config, ranks: int) -> int:
    """Returns how many micro-batches a rank runs in a step."""
    return config.train.batch_size // (ranks // config.parallel.sequence) // (config.train.micro_batch_size or 1)


def _flops(layer: nn.Linear) -> int:
    return 2 * layer.weight.numel()
