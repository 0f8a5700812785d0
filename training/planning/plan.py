"""Resolves a config: turns every `auto` into a choice for this hardware and this text."""

import math
from dataclasses import replace

from ...common.errors import ConfigError
from ...common.options import check_values
from ...common.paths import output_folder
from ...configs.checks import check
from ...configs.counts import with_counts
from ...configs.schema import Config, Optimizer, Parallel, Train
from ...kernels.backend import resolve_backend
from ...model.architecture import Architecture
from ...model.parts.fused import misfit_widths
from ...model.stack import check_device, components_of, with_all_options
from ..feeding.text import tokenizer_size
from ..hardware import DTYPES
from ..objectives.registry import find_objective
from ..plugins import with_plugin_options
from ..start.branch import with_parent
from ..start.finding import Start
from ..start.init_from import with_export
from ..world import World
from ..zero import can_compile
from .graphs import uses_graph
from .memory import held_tokens
from .precision import choose_fused, choose_precision, prefers_whole_blocks
from .recomputation import choose_recomputation

MICRO_BATCH_TOKENS = 32_768  # This many keep a large GPU busy.
LR_TIMES_WIDTH = 0.6  # The default learning rate falls with the width, and is 6e-4 at 1,024.
FINE_TUNING_LR_RATIO = 0.1  # Trained weights start at the default schedule's final learning rate.
VOCABULARY_MULTIPLE = 128  # The head's matmuls then have whole tiles.


def resolve(asked: Config, world: World, vocabulary: int | None = None, start: Start | None = None) -> Config:
    """Returns the config that runs. It refuses what this hardware cannot do, before any text is tokenised.

    Args:
        vocabulary: the number of ids in the data, by default that of its tokenizer.
        start: the checkpoint that the run continues from, if any.
    """
    if asked.run.dir is not None and not asked.run.dry:
        output_folder(asked.run.dir, "run.dir")
    check_values(asked)
    config = with_export(with_parent(asked, start), start)
    config = with_counts(config, start.manifest.step, start.manifest.tokens) if start else with_counts(config)
    check(config, world.size)
    config = with_plugin_options(config)
    train = _as_on_a_gpu(config) if plans_for_a_gpu(config, world) else config.train
    train = _for_device(train, config.model, config.parallel, world)
    model = _with_vocabulary(config.model, tokenizer_size(config.data) if vocabulary is None else vocabulary)
    config = replace(
        config,
        model=with_all_options(model),
        train=train,
        optimizer=_with_matrices(_with_learning_rate(config, start), start),
    )
    find_objective(config.objective.kind).check(config, world)
    config = replace(config, train=replace(train, recompute=choose_recomputation(config, world)))
    return replace(config, train=replace(config.train, cuda_graph=uses_graph(config, world)))


def plans_for_a_gpu(config: Config, world: World) -> bool:
    """Returns whether this is a dry run on a CPU that was given a GPU's memory size."""
    return config.run.dry and config.train.memory_limit_gib is not None and not world.on_gpu


def _for_device(train: Train, model: Architecture, parallel: Parallel, world: World) -> Train:
    """Chooses the precision, whether to fuse and to compile, and the micro-batch size."""
    precision = choose_precision(train.precision, model, world)
    try:
        backend = resolve_backend(model.backend, world.device, DTYPES[precision])
    except ValueError as error:
        raise ConfigError(str(error).replace("backend='torch'", "model.backend=torch")) from None
    check_device(model, world.device, DTYPES[precision])
    train = replace(train, precision=precision)
    train = replace(train, fused=choose_fused(train, model, parallel, world))
    if train.compile and parallel.experts > 1 and not (train.fused or precision == "fp8"):
        raise ConfigError("Whole blocks cannot be compiled with parallel.experts above 1. Set train.compile=null.")
    compiles_by_default = world.on_gpu and backend == "triton" and _should_compile(train, model, parallel)
    return replace(
        train,
        compile=compiles_by_default if train.compile is None else train.compile,
        micro_batch_size=choose_micro_batch(train, parallel, world.size),
    )


def choose_micro_batch(train: Train, parallel: Parallel, ranks: int) -> int:
    """Returns the given micro-batch size, or the largest divisor of a rank's batch within `MICRO_BATCH_TOKENS`."""
    if train.micro_batch_size:
        return train.micro_batch_size
    rows = train.batch_size // (ranks // parallel.sequence)
    most = min(rows, MICRO_BATCH_TOKENS // held_tokens(train, parallel))
    return max((n for n in range(1, most + 1) if rows % n == 0), default=1)


def _with_vocabulary(model: Architecture, ids: int) -> Architecture:
    if model.vocab_size is None:
        return replace(model, vocab_size=math.ceil(ids / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE)
    if model.vocab_size < ids:
        raise ConfigError(
            f"model.vocab_size={model.vocab_size} is below the tokenizer's {ids}. "
            "Leave model.vocab_size out, and it follows the tokenizer."
        )
    return model


def _with_learning_rate(config: Config, start: Start | None) -> Optimizer:
    """Chooses the default learning rate. A run that began with a default keeps that one."""
    optimizer = config.optimizer
    if optimizer.lr is not None:
        return optimizer
    if start and start.manifest.asked and start.manifest.asked["optimizer"]["lr"] is None:
        return replace(optimizer, lr=start.manifest.config["optimizer"]["lr"])
    lr = LR_TIMES_WIDTH / (config.model.base_width or config.model.hidden_size)
    return replace(optimizer, lr=lr * FINE_TUNING_LR_RATIO if config.run.init_from else lr)


def _with_matrices(optimizer: Optimizer, start: Start | None) -> Optimizer:
    """Chooses whether Muon splits stacked matrices. A resume keeps its choice, and runs older than the key do not."""
    if optimizer.kind != "muon" or optimizer.split_matrices is not None:
        return optimizer
    splits = start is None or bool(start.manifest.config["optimizer"]["split_matrices"])
    return replace(optimizer, split_matrices=splits)


def _as_on_a_gpu(config: Config) -> Train:
    """Makes the choices that a Hopper GPU would get."""
    train = replace(config.train, precision="bf16") if config.train.precision == "auto" else config.train
    if train.fused is None:
        can_fuse = train.precision != "fp32" and not misfit_widths(config.model)
        train = replace(train, fused=can_fuse and not prefers_whole_blocks(train, config.model, config.parallel))
    compiles = _should_compile(train, config.model, config.parallel) if train.compile is None else train.compile
    return replace(train, compile=compiles)


def _should_compile(train: Train, model: Architecture, parallel: Parallel) -> bool:
    """Returns whether compiling is safe and helps. Beside fused sublayers, only some layers gain."""
    is_fused = train.fused or train.precision == "fp8"
    if is_fused:
        return can_compile(parallel) and any(x.gains_from_compiling(model) for x in components_of(model).values())
    return can_compile(parallel) and parallel.experts == 1  # Their exchange would break a block's graph.
