"""A training run, from its config to its last checkpoint."""

import logging
import shlex
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.profiler import record_function

from ..common.errors import ConfigError, Diverged, RunError
from ..configs.schema import Config
from ..configs.unused import unused_settings
from .callbacks.validation import TaskScorer
from .feeding.dataset import check_dataset
from .feeding.text import check_data_is_named, open_run_text
from .planning.plan import resolve
from .rank_status import RankStatus, all_gather_status
from .reporting.diagnostics import batch_diagnostics, norms_by_layer
from .reporting.metrics import Stopwatch, tracing
from .reporting.stragglers import RankTimer, slowest_rank
from .reporting.summary import data_warnings, describe, memory_advice
from .saving.run_folder import RunFolder
from .schedule import learning_rate
from .start.branch import open_dataset
from .start.earlier_targets import check_targets, names_same_data
from .start.finding import find_start
from .stopping import BY_CALLBACK, StopRequest, reason_to_stop
from .trainer import Trainer, open_trainer
from .watchdog.watch import Watchdog
from .world import World

log = logging.getLogger(__name__)

TRACE = "trace.json.gz"
PROFILED_STEP = 4  # By this step of a process, compilation and allocation are over.


def train(config: Config, score_tasks: TaskScorer | None = None) -> Path | None:
    """Trains a model, or resumes if `run.dir` holds a checkpoint. Returns the run folder, or None after a dry run."""
    if config.validation.tasks and score_tasks is None:
        raise ConfigError(
            "For validation.tasks, pass score_tasks=Tasks(config.validation), as docs/reference/python.md shows."
        )
    world = World.find()
    deadline = time.monotonic() + 3600 * config.run.max_hours if config.run.max_hours else None
    start = find_start(config.run.dir, config.run.branch_from, config.run.branch_step)
    resolved = resolve(config, world, start=start)
    check_data_is_named(resolved, start and start.manifest.config)
    for warning in unused_settings(resolved):
        log.warning("%s", warning)
    own = start if start and not start.is_parent else None
    # Tokenising can take hours, so it comes before any collective that could time out.
    text = open_run_text(resolved, trained_on=own.manifest.corpus if own and names_same_data(own, resolved) else None)
    check_targets(text, resolved, resumed=own)
    dataset = open_dataset(resolved, text.mixture, start)
    check_dataset(resolved, dataset)
    log.info("%s", describe(config, resolved, world, dataset, start))
    for warning in data_warnings(resolved, dataset, start):
        log.warning("%s", warning)
    if resolved.run.dry:
        return None

    world.connect(resolved.parallel.timeout_minutes)
    try:
        with Watchdog(world, resolved.parallel.timeout_minutes) as watchdog, ExitStack() as stack:
            with watchdog.during("its start", allow_slow=True):
                trainer = stack.enter_context(open_trainer(resolved, config, world, text, dataset, start, score_tasks))
            with StopRequest(deadline) as stop:
                _run(trainer, stop, watchdog)
    except torch.OutOfMemoryError as error:
        raise RunError(memory_advice(resolved, world)) from error
    return trainer.path


def _run(trainer: Trainer, stop: StopRequest, watchdog: Watchdog) -> None:
    """Runs the training loop: step, validate, log, save."""
    config, world, callbacks = trainer.config, trainer.engine.world, trainer.callbacks
    if trainer.step >= config.last_step:
        log.info("Nothing is left to train. Raise train.steps to go on, or set a new run.dir for a new run.")
    profiled_step = _profiled_step(trainer)
    slow_steps = (trainer.step + 1, profiled_step)  # The first step compiles.
    stopwatch, rank_timer = Stopwatch(trainer.engine), RankTimer(trainer.engine)
    save_metrics: dict[str, float] = {}  # A step is logged before it is saved, so the next step reports the stall.

    for step in range(trainer.step + 1, config.last_step + 1):
        with watchdog.during(f"step {step}", allow_slow=step in slow_steps or callbacks.is_slow(step)):
            with tracing(trainer.path / TRACE if step == profiled_step and world.is_main else None):
                metrics = _take_step(trainer, stopwatch) | save_metrics
            with stopwatch.paused():
                callbacks.after_step(step, metrics)  # Validation is a callback.
            stop_reason, rank_metrics = _exchange_status(trainer, stop, rank_timer)

        is_last = stop_reason is not None or step == config.last_step
        saving = _is_save_due(trainer, is_last)
        if trainer.reporter:
            trainer.reporter.report(metrics | rank_metrics, durable=saving or is_last)

        _stop_if_diverged(trainer, watchdog)
        if trainer.health.weights_are_healthy:  # This step's loss has tested the weights of the latest checkpoint.
            trainer.checkpoints.prune_after_save()
        save_metrics = _save(trainer, watchdog, is_last, ends_early=stop_reason == BY_CALLBACK) if saving else {}

        if stop_reason == BY_CALLBACK:
            log.info("A callback has ended the run.")
            break
        if stop_reason and step < config.last_step:
            advice = f"Add run.dir={shlex.quote(str(trainer.path))} to resume." if saving else "Nothing was saved."
            log.info("Stopped by %s after step %d. %s", stop_reason, step, advice)
            return
        if saving or step == profiled_step:
            stopwatch.restart()
            rank_timer.restart()

    world.on_main(lambda: RunFolder.mark_finished(trainer.path))
    log.info("At step %d of %d. The run is in %s", trainer.step, config.train.steps, trainer.path)


def _take_step(trainer: Trainer, stopwatch: Stopwatch) -> dict[str, Any]:
    """Trains on the next batch, and returns the step's metrics."""
    config, engine = trainer.config, trainer.engine
    step = trainer.step + 1
    with record_function("data"):
        batches = trainer.loader.batches(step, position=trainer.tokens)
    diagnostics = {}
    if diagnosing := _is_multiple(step, config.train.diagnostics_every):
        with record_function("diagnostics"):
            row_starts = trainer.loader.row_starts(step, position=trainer.tokens)
            diagnostics = batch_diagnostics(engine, trainer.dataset, batches[0], row_starts)
    lr = learning_rate(step, config.train.steps, peak=config.optimizer.lr or 0.0, schedule=config.schedule)
    torch.manual_seed(hash((config.run.seed, step, engine.world.rank)))  # Dropout in a plug-in then resumes exactly.
    result = engine.step(batches, lr, masked=trainer.dataset.has_masks, with_norms=diagnosing)
    trainer.step = step
    trainer.tokens += trainer.loader.tokens_per_step

    metrics: dict[str, Any] = {"step": step, "loss": result.loss, "lr": lr, "grad_norm": result.grad_norm}
    metrics["tokens"] = trainer.tokens
    flops_per_token = engine.flops_per_token(batches)
    metrics |= trainer.compute.count(trainer.tokens, flops_per_token)
    metrics |= stopwatch.lap(batches, flops_per_token) | engine.metrics
    metrics |= trainer.health.flags(step, result)
    if trainer.engine.saturated is not None:
        metrics |= trainer.health.saturation(step, trainer.engine.saturated)
    if config.data.sources:
        metrics["source_tokens"] = trainer.dataset.source_tokens(trainer.tokens)
    return metrics | diagnostics | (norms_by_layer(engine.norms) if engine.norms else {})


def _profiled_step(trainer: Trainer) -> int | None:
    train = trainer.config.train
    if train.profile_step is None:
        return min(trainer.step + PROFILED_STEP, trainer.config.last_step) if train.profile else None
    if not trainer.step < train.profile_step <= trainer.config.last_step:
        log.warning("train.profile_step=%d is no step of this process, so nothing is traced.", train.profile_step)
    return train.profile_step


def _exchange_status(trainer: Trainer, stop: StopRequest, rank_timer: RankTimer) -> tuple[str | None, dict[str, Any]]:
    """Gathers all ranks' status. Returns why the run should stop, if it should, and metrics about the ranks."""
    cause = stop.cause(trainer.callbacks.run.should_finish)
    own = RankStatus(cause, trainer.checkpoints.has_failed_write, rank_timer.arrival())
    statuses = all_gather_status(trainer.engine.world, own)
    rank_timer.restart()  # All ranks leave the all-gather at the same moment.
    metrics = slowest_rank([status.arrival for status in statuses])
    if any(status.has_failed_write for status in statuses):
        metrics |= trainer.checkpoints.report_failed_write()
    return reason_to_stop(status.stop_cause for status in statuses), metrics


def _save(trainer: Trainer, watchdog: Watchdog, is_last: bool, ends_early: bool) -> dict[str, float]:
    """Saves a checkpoint, in the background unless the process is about to exit. Returns the stall, as a metric."""
    start = time.perf_counter()
    with watchdog.during(f"the save of step {trainer.step}", allow_slow=True):
        states = trainer.callbacks.states()
        trainer.checkpoints.save(trainer.engine, trainer.step, trainer.tokens, states, not is_last, ends_early)
        if is_last and trainer.health.weights_are_healthy:  # No later step can test these weights.
            trainer.checkpoints.prune_after_save()
    seconds = time.perf_counter() - start
    log.info("Saving step %d stalled the run for %.2f s.", trainer.step, seconds)
    return {"save_stall_seconds": seconds}


def _is_save_due(trainer: Trainer, is_last: bool) -> bool:
    settings = trainer.config.checkpoint
    is_regular = _is_multiple(trainer.step, settings.every) and trainer.health.is_worth_saving
    is_milestone = settings.is_milestone(trainer.step) or settings.keeps_weights(trainer.step)
    return settings.enabled and (is_last or is_regular or is_milestone)


def _stop_if_diverged(trainer: Trainer, watchdog: Watchdog) -> None:
    """Raises if the run cannot recover, and leaves its last healthy checkpoint as the one to resume from."""
    health = trainer.health
    train = trainer.config.train
    if health.skipped_in_a_row >= train.max_skipped_steps:
        raise Diverged(
            f"{health.skipped_in_a_row} steps in a row had non-finite gradients. Any checkpoint is intact: "
            "run the same command with a lower optimizer.lr."
        )
    if health.should_abort(train.max_diverged_steps, is_final_step=trainer.step == train.steps):
        with watchdog.during(f"step {trainer.step}", allow_slow=True):  # `abandon_from` waits for any write.
            # A step's loss comes from the weights of the step before it.
            healthy = trainer.checkpoints.abandon_from(health.diverged_since - 1)
        way_back = f"to go on from step {healthy}" if healthy else "and a new run.dir, as no checkpoint is healthy"
        raise Diverged(
            f"The run has diverged: since step {health.diverged_since} its loss is far above its best, "
            f"{health.best_median:.2f}. Run it again with a lower optimizer.lr {way_back}. "
            "If the text has changed that much, set train.max_diverged_steps=0."
        )


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
