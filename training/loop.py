"""A training run, from its config to its last checkpoint."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..configs.checks import check
from ..configs.schema import RECOMPUTE_LEVELS, Config
from ..data.corpus import Corpus
from ..data.stream import Batch, TokenStream
from . import checkpoints
from .batches import Loader, open_corpora, validation_batches
from .engine import Engine
from .errors import RunError
from .hardware import device_name
from .metrics import Reporter, Stopwatch, tracing
from .plan import choose_kernels, choose_sizes
from .run_folder import RunFolder
from .schedule import learning_rate
from .world import World

log = logging.getLogger(__name__)

PROFILED_STEP = 4  # of this process: by then compilation and allocation are over


@dataclass
class Job:
    """All that the loop works with."""

    engine: Engine
    path: Path
    corpus: Corpus
    loader: Loader
    validation: list[Batch]
    report: Callable[[dict[str, Any], bool], None]
    step: int  # the last one taken
    tokens: int


def train(config: Config) -> Path:
    """Trains, or resumes if `run.dir` holds a checkpoint. Returns the run folder."""
    world = World.find()
    check(config, world.size)
    planned = choose_kernels(config, world)
    corpus, held_out = open_corpora(config.data, config.validation.every > 0)  # slow: before any collective can time out
    planned = choose_sizes(planned, world, corpus.vocab_size)
    world.connect(config.parallel.timeout_minutes)
    try:
        with ExitStack() as stack:
            job = _set_up(stack, config, planned, world, corpus, held_out)
            _loop(job, planned)
    except torch.OutOfMemoryError as error:
        raise RunError(_memory_advice(planned, world)) from error
    return job.path


def _loop(job: Job, config: Config) -> None:
    engine, steps, first = job.engine, config.train.steps, job.step + 1
    last = min(steps, config.run.stop_at_step or steps)
    stopwatch, skipped = Stopwatch(engine), 0
    for step in range(first, last + 1):
        batches = job.loader.batches(job.tokens)
        lr = learning_rate(step, steps, config.optimizer.lr or 0.0, config.schedule)
        traced = config.train.profile and engine.world.is_main and step == min(first + PROFILED_STEP - 1, last)
        with tracing(job.path / "trace.json.gz" if traced else None):
            result = engine.step(batches, lr)
        job.step, job.tokens = step, job.tokens + job.loader.tokens_per_step
        metrics: dict[str, Any] = {"step": step, "loss": result.loss, "lr": lr, "grad_norm": result.grad_norm}
        metrics |= {"tokens": job.tokens, **stopwatch.lap(batches)}

        skipped = skipped + 1 if result.skipped else 0
        if result.skipped:
            metrics["skipped"] = True
            log.warning("Step %d was skipped, because its gradient is not finite.", step)
        if job.validation and (step % config.validation.every == 0 or step == steps):
            metrics["val_loss"] = engine.evaluate(job.validation)
        failed = skipped >= config.train.max_skipped_steps
        due = step == last or (config.checkpoint.every > 0 and step % config.checkpoint.every == 0 and not skipped)
        saving = config.checkpoint.enabled and due and not failed
        job.report(metrics, saving)

        if failed:
            raise RunError(
                f"{skipped} steps in a row had non-finite gradients. The last checkpoint is intact: "
                "run the same command with a lower optimizer.lr to resume from it."
            )
        if saving:
            checkpoints.save(engine, job.path, step, job.tokens, job.corpus)
        if saving or "val_loss" in metrics:
            stopwatch.restart()
    log.info("At step %d of %d. The run is in %s", job.step, steps, job.path)


def _set_up(stack: ExitStack, asked: Config, config: Config, world: World, corpus: Corpus, held_out: Corpus | None) -> Job:
    folders: list[RunFolder] = []  # on rank 0

    def take_folder() -> Path:
        folders.append(stack.enter_context(closing(RunFolder(config))))
        return folders[0].path

    path = world.on_main(take_folder)
    config.run.dir = str(path)
    saved = checkpoints.find_resumable(path, config, corpus, world)
    step, tokens = (saved.step, saved.tokens) if saved else (0, 0)
    engine = stack.enter_context(closing(Engine(config, world)))
    _describe(engine, asked, corpus)
    if saved:
        checkpoints.load(engine, path, saved)
        log.info("Resumed from step %d.", step)
    world.on_main(lambda: folders[0].start(config, corpus.tokenizer_dir, step))
    report = stack.enter_context(Reporter(folders[0], config)).report if world.is_main else lambda *_: None
    loader = Loader(TokenStream(corpus, config.run.seed), config, world)
    validation = validation_batches(held_out, config, world) if held_out else []
    return Job(engine, path, corpus, loader, validation, report, step, tokens)


def _describe(engine: Engine, asked: Config, corpus: Corpus) -> None:
    config, world, train = engine.config, engine.world, engine.config.train
    tokens = train.steps * train.batch_size * train.seq_len
    log.info(
        f"Model:    {config.run.name}, {engine.parameter_count:,} parameters\n"
        f"Data:     {corpus.num_tokens:,} tokens in {corpus.num_documents:,} documents\n"
        f"Training: {train.steps:,} steps of {train.batch_size} x {train.seq_len:,} tokens, "
        f"{tokens / corpus.num_tokens:.2f} epochs, in micro-batches of {train.micro_batch_size}\n"
        f"Hardware: {world.size} x {device_name(world.device)}, {train.precision}, ZeRO-{config.parallel.zero_stage}\n"
        f"Kernels:  {', '.join(engine.kernel_names())}, {'compiled' if train.compile else 'not compiled'}, "
        f"recompute={train.recompute}{' (the fastest that fits)' if asked.train.recompute == 'auto' else ''}\n"
        f"Folder:   {config.run.dir}"
    )


def _memory_advice(config: Config, world: World) -> str:
    train, fixes = config.train, []
    if leaner := RECOMPUTE_LEVELS[RECOMPUTE_LEVELS.index(train.recompute) + 1 :]:
        fixes.append(f"train.recompute={' or '.join(leaner)}")
    if train.micro_batch_size != 1:
        fixes.append(f"a train.micro_batch_size below {train.micro_batch_size}")
    if world.size > 1 and config.parallel.zero_stage < 3:
        fixes.append(f"parallel.zero_stage={config.parallel.zero_stage + 1}")
    fixes.append(f"a train.seq_len below {train.seq_len:,}")
    return f"The GPU ran out of memory. Try, in this order: {'; '.join(fixes)}."
