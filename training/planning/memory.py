"""Estimates one rank's peak memory from the model's shapes."""

import math
from dataclasses import asdict

import torch
from torch import nn

from ...common.errors import ConfigError
from ...configs.schema import RECOMPUTE_LEVELS, Parallel, Train
from ...kernels.dense.cross_entropy import SLICE_BYTES
from ...model.architecture import Architecture
from ...model.block import Block
from ...model.configuration import TnlConfig
from ...model.modeling import TnlForCausalLM
from ..hardware import DTYPES, GIB, memory_gib
from ..zero import state_bytes

# Past these, even the shapes would take minutes to build.
MOST_WIDTH = 2**18
MOST_WEIGHTS = 1e13

RESERVE_GIB = 2.0  # for the CUDA context and communication buffers, which the allocator does not count
HEAD_GRADIENT_BYTES = 4 + 2  # of a weight: the loss sums its gradient in fp32, and hands on a bf16 copy
FP8_HEAD_BYTES = 2 + 4 + 4  # the weight in two layouts, its gradient's sum and one slice's part
FP8_BACKWARD_FACTOR = 1.8  # as BACKWARD_FACTOR below. Gradients have two layouts
LOSS_VECTORS = 4  # of the model's width, for each token: the last norm's input and output, and their gradients
BACKWARD_FACTOR = 1.2  # a layer's backward pass holds all that it could keep, and a fifth more in gradients
# Vectors of the model's width that a block keeps for a token, beside the inputs and results of its linear layers.
# Compiled, those are the attention's output, and a norm's input. Eager norms and gates keep their own steps too.
EXTRA_RESULTS = {"compiled": 1, "eager": 3}
EXTRA_INPUTS = {"compiled": 1, "eager": 6}
GATE_INPUTS = 2  # so many fewer without an output gate, where the last layer reads the attention's output itself


def budget_gib(limit_gib: float | None, device: torch.device, dry: bool = False) -> float:
    """What a run may plan to use. A dry run takes the limit at its word, whichever machine it is on."""
    if dry and limit_gib:
        return limit_gib
    return min(limit_gib or math.inf, memory_gib(device) - RESERVE_GIB)


def meta_model(architecture: Architecture) -> TnlForCausalLM:
    """The model's shapes, with no memory behind them."""
    width = architecture.hidden_size
    widest = max(width, architecture.intermediate_size, architecture.gate_rank or 0)
    weights = width * (architecture.num_hidden_layers * widest + (architecture.vocab_size or 0))
    if weights > MOST_WEIGHTS or width > MOST_WIDTH:
        raise ConfigError(
            f"This model is too large: it may have a width of {MOST_WIDTH:,} and "
            f"{MOST_WEIGHTS:.0e} weights. Lower its sizes."
        )
    with torch.device("meta"):
        return TnlForCausalLM(TnlConfig(**asdict(architecture)))


def held_tokens(train: Train, parallel: Parallel) -> int:
    """How many of a sequence's tokens have their activations on one rank at once."""
    return min(math.ceil(train.seq_len / parallel.sequence), train.segment_len or train.seq_len)


def peak_gib(architecture: Architecture, train: Train, parallel: Parallel, ranks: int) -> dict[str, float]:
    """One rank's peak at each level of recomputation. With Muon it is a little less."""
    model = meta_model(architecture)
    tokens = (train.micro_batch_size or 1) * held_tokens(train, parallel)
    bytes_per_channel = tokens * DTYPES[train.precision].itemsize
    if train.precision == "fp8":
        layers = [_kept_in_fp8(block, tokens) for block in model.model.layers]
    else:
        kept = [_kept_channels(block, "compiled" if train.compile else "eager") for block in model.model.layers]
        layers = [{level: channels * bytes_per_channel for level, channels in layer.items()} for layer in kept]

    parameters = state_bytes(model.num_parameters(), parallel, train.precision, ranks)
    loss = (
        (2 if train.precision == "fp8" else 1) * SLICE_BYTES  # FP8 has the logits' gradient beside them
        + (FP8_HEAD_BYTES if train.precision == "fp8" else HEAD_GRADIENT_BYTES) * model.lm_head.weight.numel()
        + LOSS_VECTORS * architecture.hidden_size * bytes_per_channel
    )
    factor = FP8_BACKWARD_FACTOR if train.precision == "fp8" else BACKWARD_FACTOR
    passing = max(loss, factor * max(layer["none"] for layer in layers))  # the two never exist together
    return {level: (parameters + sum(layer[level] for layer in layers) + passing) / GIB for level in RECOMPUTE_LEVELS}


def validation_gib(architecture: Architecture, tokens: int) -> float:
    """What a pass without gradients holds at once in bf16: one feed-forward layer's values, or a slice of logits."""
    channels = 3 * architecture.intermediate_size + 8 * architecture.hidden_size
    return (2 * channels * tokens + SLICE_BYTES) / GIB


def _kept_in_fp8(block: Block, tokens: int) -> dict[str, int]:
    """How many bytes a block keeps for its backward pass, at each level of recomputation."""
    d = block.mlp.down.out_features
    products = [module for module in block.mixer.modules() if isinstance(module, nn.Linear)]
    # In bf16 the products' results, the last of which stands for the mixer's own. In one byte two inputs and a slope.
    results = sum(product.out_features for product in products) + block.mixer.kept_channels()
    slope = max((product.out_features for product in products), default=0) if block.mixer.has_activation else 0
    mixer = 2 * (results + block.mixer.kept_steps.compiled * d) + 2 * d + slope
    convolutions = 0 if block.mixer_conv is None else 2 * d  # each keeps its norm in one byte
    weights = sum(weight.numel() for weight in block.parameters())
    everything = tokens * (mixer + convolutions + d + 3 * block.mlp.down.in_features) + weights
    without_unit = tokens * (mixer + convolutions + d) + weights + block.mlp.up.weight.numel()
    return {"none": everything, "elementwise": everything, "mlp": without_unit, "full": tokens * 2 * d}


def _kept_channels(block: Block, mode: str) -> dict[str, int]:
    """How many values a block keeps of each token for its backward pass, at each level of recomputation."""
    products = [module for module in block.modules() if isinstance(module, nn.Linear)]
    d = block.mlp.down.out_features
    steps = getattr(block.mixer.kept_steps, mode)
    results = sum(product.out_features for product in products) + EXTRA_RESULTS[mode] * d + block.mixer.kept_channels()

    # The gated unit finds its last input again. Compiled, a mixer's first layers share theirs, which leaves three of
    # the model's width: that one, and those of the mixer's last layer and of the unit.
    widths = [product.in_features for product in products if product is not block.mlp.down]
    shared = max(0, widths.count(d) - 3) if mode == "compiled" else 0
    absent = GATE_INPUTS if mode == "compiled" and not block.mixer.has_output_gate else 0
    inputs = sum(widths) + (EXTRA_INPUTS[mode] + steps - shared - absent) * d
    return {"none": results + inputs, "elementwise": results, "mlp": results - block.mlp.up.out_features, "full": d}
