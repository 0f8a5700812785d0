"""Works out a run's steps, memory, time and disk on a stated cluster."""

from dataclasses import dataclass, replace

import torch

from ....common.errors import ConfigError
from ....configs.schema import Checkpoint, Config
from ....model.mixer import OptimizerRole
from ....model.modeling import TnlForCausalLM
from ...feeding.text import tokenizer_size
from ...objectives.registry import objective_gib
from ...start.finding import find_start
from ...world import World
from ..memory import RESERVE_GIB, meta_model, peak_gib
from ..plan import resolve
from . import PlanOptions
from .gpus import GPUS
from .traffic import FP32_BYTES, Network, step_collectives
from .work import micro_batches, work_of, work_seconds

KNOWN_TOKENIZERS = {"openai-community/gpt2": 50_257, "gpt2": 50_257}  # so that the experiments need no network


@dataclass(frozen=True)
class Forecast:
    parameters: int
    active_parameters: int
    tokens: int
    steps: int
    warmup_steps: int
    micro_batch_size: int
    micro_batches: int  # of a rank in a step
    recompute: str
    memory_gib: float
    memory_limit_gib: float
    flops: float  # the model's, as MFU counts them
    tgs: float
    waiting_share: float  # of a step, for the network
    hours: float
    gpu_hours: float
    corpus_bytes: int
    checkpoint_bytes: int  # of one
    all_checkpoints_bytes: int  # the most that lie on the disk at once


def as_on_cluster(config: Config, options: PlanOptions) -> Config:
    """Resolves a config as a run on the stated cluster would."""
    gpu = GPUS[options.card]
    if config.train.precision == "fp32":
        raise ConfigError("No speed has been measured in fp32. Plan with train.precision=bf16 or fp8.")
    if config.train.precision == "fp8" and not gpu.has_fp8:
        raise ConfigError(f"The {gpu.name} has no FP8 arithmetic. Set train.precision=bf16, or another GPU as card.")
    limit = min(config.train.memory_limit_gib or gpu.memory_gib, gpu.memory_gib - RESERVE_GIB)
    fused = config.train.fused if gpu.is_hopper else bool(config.train.fused)  # By default, a dry run plans for Hopper.
    train = replace(config.train, memory_limit_gib=limit, fused=fused)
    config = replace(config, train=train, run=replace(config.run, dry=True))
    world = World(rank=0, size=options.gpus, device=torch.device("cpu"))
    start = find_start(config.run.dir, config.run.branch_from, config.run.branch_step)
    return resolve(config, world, config.model.vocab_size or _vocabulary(config), start)


def forecast(config: Config, options: PlanOptions) -> Forecast:
    """Forecasts the run of a config that `as_on_cluster` has resolved."""
    train, ranks, gpu = config.train, options.gpus, GPUS[options.card]
    model = meta_model(config.model)
    step_tokens = train.batch_size * train.seq_len
    tokens = train.steps * step_tokens

    if options.tgs:
        working = step_tokens / ranks / options.tgs
    else:
        working = work_seconds(work_of(config, model, ranks), train.precision, gpu)
    network = Network(options.node_ranks, options.links, options.link_gbit, gpu.inside_gbyte)
    waiting = network.waiting_seconds(step_collectives(config, model, ranks), working / micro_batches(config, ranks))
    hours = train.steps * (working + waiting) / 3600
    one_checkpoint = checkpoint_bytes(config, model)
    whole, weights_only = _most_checkpoints(config.checkpoint, train.steps)
    return Forecast(
        parameters=model.num_parameters(),
        active_parameters=model.active_parameters(),
        tokens=tokens,
        steps=train.steps,
        warmup_steps=config.schedule.warmup_steps,
        micro_batch_size=train.micro_batch_size or 1,
        micro_batches=micro_batches(config, ranks),
        recompute=train.recompute,
        memory_gib=peak_gib(config.model, train, config.parallel, ranks)[train.recompute]
        + objective_gib(config, World(0, ranks, torch.device("cpu"))),
        memory_limit_gib=train.memory_limit_gib or gpu.memory_gib,
        flops=tokens * model.flops_per_token(context=train.seq_len / 2),
        tgs=step_tokens / ranks / (working + waiting),
        waiting_share=waiting / (working + waiting),
        hours=hours,
        gpu_hours=hours * ranks,
        corpus_bytes=tokens * (2 if model.config.vocab_size <= 1 << 16 else 4),
        checkpoint_bytes=one_checkpoint,
        all_checkpoints_bytes=whole * one_checkpoint + weights_only * FP32_BYTES * model.num_parameters(),
    )


def checkpoint_bytes(config: Config, model: TnlForCausalLM) -> int:
    """Counts the fp32 weights, and AdamW's two moments or Muon's one."""
    parameters = model.num_parameters()
    values = 3 * parameters
    if config.optimizer.kind == "muon":
        values -= sum(x.numel() for x, role in model.optimizer_roles().items() if role is OptimizerRole.MATRIX)
    return FP32_BYTES * values


def _most_checkpoints(keeping: Checkpoint, steps: int) -> tuple[int, int]:
    """Counts the most full checkpoints on the disk, with the one being written, and the weights-only ones."""
    if not keeping.enabled:
        return 0, 0

    def multiples(every: int) -> int:
        return steps // every if every else 0

    milestones = multiples(keeping.keep_every) + sum(step <= steps for step in set(keeping.keep_steps))
    weights_only = multiples(keeping.weights_every)
    others = max(1, multiples(keeping.every) + weights_only)
    return milestones + min(others, keeping.keep_last + 1), weights_only


def _vocabulary(config: Config) -> int:
    if config.run.init_from:
        return 0  # the export has its own
    return KNOWN_TOKENIZERS.get(config.data.tokenizer or "") or tokenizer_size(config.data)
