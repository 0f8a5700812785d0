"""Formats what `tnl plan` prints: the figures, and what each is based on."""

from rich.filesize import decimal

from ....configs.schema import Config, optimizer_name
from ....model.convert.llama import is_llama
from ....model.stack import mixers_of
from . import PlanOptions
from .forecast import Forecast
from .gpus import GPUS, MEASURED

LABEL_WIDTH = 13
MEASURED_PARAMETERS = (3e8, 3.5e9)


def describe(plan: Forecast, config: Config, options: PlanOptions) -> str:
    train, gpu = config.train, GPUS[options.card]
    fits = plan.memory_gib <= plan.memory_limit_gib
    size = f"{plan.parameters:,} parameters"
    size += f" of which {plan.active_parameters:,} are active" if config.model.experts else ""
    figures = {
        "Model": f"{config.run.name}, {size}, by {optimizer_name(config.optimizer.kind)}",
        "Hardware": f"{options.gpus:,} x {gpu.name}, {train.precision}, ZeRO-{config.parallel.zero_stage}",
        "Training": f"{plan.tokens:,} tokens: {plan.steps:,} steps of {train.batch_size:,} x {train.seq_len:,}, "
        f"of which {plan.warmup_steps:,} warm up",
        "On a GPU": f"{plan.micro_batches:,} x {plan.micro_batch_size} sequences a step, recompute={plan.recompute}",
        "Memory": f"{plan.memory_gib:.1f} of {plan.memory_limit_gib:.0f} GiB" + ("" if fits else _advice(config)),
        "Compute": f"{plan.flops:.2e} FLOPs",
        "Speed": f"{plan.tgs:,.0f} TGS, with {plan.waiting_share:.1%} of a step spent waiting for the network",
        "Time": f"{plan.hours:,.1f} hours, {plan.gpu_hours:,.0f} GPU-hours, without validation, saves and restarts",
        "Corpus": f"{decimal(plan.corpus_bytes)} of tokens, if none is repeated",
        "Checkpoints": f"{decimal(plan.checkpoint_bytes)} each, at most {decimal(plan.all_checkpoints_bytes)} at once",
    }
    lines = [f"{name}:".ljust(LABEL_WIDTH) + text for name, text in figures.items()]
    return "\n".join([*lines, "", *(f"- {ground}" for ground in grounds(plan, config, options))])


def grounds(plan: Forecast, config: Config, options: PlanOptions) -> list[str]:
    """Says which figures are based on measurements, and where this run differs from what was measured."""
    fitted = "Memory is" if options.tgs else "Memory and one GPU's speed are"
    lines = [
        "Steps, FLOPs and disk are counted.",
        f"{fitted} fitted to measurements of tnl and llama from 0.4B to 3B, on one {MEASURED.name}.",
    ]
    if options.tgs:
        lines.append("One GPU's speed is as you stated it.")
    elif options.card != "h200":
        lines.append(f"The speed of the {GPUS[options.card].name} is not measured, but scaled by the datasheets.")
    if unmeasured := _unmeasured(plan, config):
        lines.append(f"Not measured: {', '.join(unmeasured)}. Time a few steps, and give their speed as tgs=N.")
    if options.gpus > 1:
        lines.append(
            f"The network is not measured. It is predicted for nodes of {options.node_ranks} GPUs with "
            f"{options.links} x {options.link_gbit:g} Gb/s."
        )
    return lines


def _unmeasured(plan: Forecast, config: Config) -> list[str]:
    model = config.model
    is_tnl = list(mixers_of(model)) == ["linear"] and model.decay == "fixed" and not model.short_conv
    least, most = MEASURED_PARAMETERS
    differences = {
        "this family": not (is_tnl or is_llama(model)),
        "this size": not least <= plan.active_parameters <= most,
        "experts": model.experts > 0,
        "Muon": config.optimizer.kind == "muon",
        "sequence parallelism": config.parallel.sequence > 1,
    }
    return [name for name, applies in differences.items() if applies]


def _advice(config: Config) -> str:
    fix = "more GPUs in parallel.shard_ranks" if config.parallel.zero_stage == 3 else "parallel.zero_stage=3"
    if config.model.experts and config.parallel.experts == 1:
        fix = f"parallel.experts=N, {fix}"
    return f". IT DOES NOT FIT: try {fix}, a smaller train.micro_batch_size, or train.segment_len"
