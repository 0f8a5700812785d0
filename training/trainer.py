"""Sets up a run: locks its folder, builds or restores its model, and assembles the parts that the loop uses."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..artifacts.export.user_code import check_user_code
from ..artifacts.run_files import LAYER_CODE, Branch, read_metrics
from ..common.errors import RunError
from ..configs.counts import with_counts
from ..configs.schema import Config
from .agreement import check_agreement, check_equal, check_shared_folder
from .callbacks.base import Callback, Callbacks, Run
from .callbacks.validation import TaskScorer, TaskScores, Validation
from .feeding.dataset import TrainingDataset
from .feeding.loader import Loader
from .feeding.text import Text
from .huggingface.lineage import inherited_lineage, with_inherited_template
from .planning.recomputation import with_common_recomputation
from .plugins import find_callbacks
from .reporting.compute import ComputeCounter, has_count
from .reporting.health import Health
from .reporting.metrics import Reporter
from .saving.checkpoints import Checkpoints
from .saving.run_folder import RunFolder
from .saving.starts import record_start
from .start.finding import Start
from .start.init_from import initial_weights
from .start.resuming import verified_start
from .start.same_run import changed_settings
from .step.engine import Engine
from .world import World

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    """The state of a run, and the parts that the training loop calls."""

    config: Config  # resolved, with its run.dir
    path: Path
    engine: Engine
    dataset: TrainingDataset
    loader: Loader
    callbacks: Callbacks
    checkpoints: Checkpoints
    health: Health
    compute: ComputeCounter
    reporter: Reporter | None  # on rank 0
    step: int  # the number of the last completed step
    tokens: int  # the number of tokens trained on so far


@contextmanager
def open_trainer(
    config: Config,
    asked: Config,
    world: World,
    text: Text,
    dataset: TrainingDataset,
    found: Start | None,
    score_tasks: TaskScorer | None,
) -> Iterator[Trainer]:
    """Locks the run folder, and builds the trainer at the step where the run starts. All ranks enter together.

    Args:
        config: the config with every `auto` setting resolved.
        asked: the config as the user gave it, which checkpoints store for a resume.
        found: the checkpoint to resume or branch from, if any. It is verified here.
    """
    check_agreement(world, config, text, found)
    config = with_common_recomputation(config, world)
    with ExitStack() as stack:
        folder: RunFolder | None = None  # Only rank 0 has one.

        def take_folder() -> Path:
            nonlocal folder
            folder = stack.enter_context(closing(RunFolder(config.run)))
            return folder.path

        path = world.on_main(take_folder)
        log.info("Folder:   %s", path)
        config = replace(config, run=replace(config.run, dir=str(path)))
        if world.size > 1 and config.checkpoint.enabled:
            check_shared_folder(world, path)

        start = verified_start(path, found, config, text.mixture, world)
        if start:
            config = with_counts(config, start.manifest.step, start.manifest.tokens)  # `start` may predate `found`.
            world.on_main(partial(check_user_code, asdict(config.model), start.run / LAYER_CODE))
            if _stays_ended(start, config):
                config = replace(config, run=replace(config.run, stop_at_step=start.manifest.step))
        engine = Engine(config, world, weights=None if start else initial_weights(config, text.mixture))
        stack.callback(engine.close)
        check_equal(world, {"the objective's frozen model": engine.objective.frozen_fingerprint})
        if start:
            _restore(engine, start, config)
        parent = start.run if start and start.is_parent else None
        lineage = inherited_lineage(config.run, start.manifest if start else None, parent)
        checkpoints = stack.enter_context(closing(Checkpoints(path, config, asked, dataset, lineage, world)))

        def start_folder() -> None:
            assert folder is not None
            is_resumed = start is not None and not start.is_parent
            with with_inherited_template(text.mixture.tokenizer_dir, lineage, dataset.has_chat) as tokenizer_dir:
                folder.start(config, tokenizer_dir, step=start.manifest.step if start and is_resumed else 0)
            if not is_resumed:
                folder.set_branch(start and Branch(str(start.run), start.manifest.step, asdict(dataset.offset)))

        world.on_main(start_folder)
        step = start.manifest.step if start else 0
        if step < config.last_step:
            record_start(path, step, world)
        train, mesh = config.train, engine.mesh
        earlier, last_count = world.on_main(lambda: _read_history(path, tokens=dataset.offset.tokens))
        yield Trainer(
            config=config,
            path=path,
            engine=engine,
            dataset=dataset,
            loader=Loader(dataset.rows, train, mesh, dataset.offset),
            callbacks=_callbacks(Run(config, path, engine), text, score_tasks, start),
            checkpoints=checkpoints,
            health=Health(
                earlier=earlier,
                vocab_size=config.model.vocab_size if train.max_diverged_steps else None,
            ),
            compute=ComputeCounter(config.model, earlier=last_count),
            reporter=stack.enter_context(Reporter(folder, config)) if folder else None,
            step=step,
            tokens=start.manifest.tokens if start else 0,
        )


def _stays_ended(start: Start, config: Config) -> bool:
    """Tells whether a callback has ended this run, and the command has changed neither its steps nor its callbacks."""
    saved = start.manifest.config
    is_unchanged = saved["train"]["steps"] == config.train.steps and saved["callbacks"] == asdict(config.callbacks)
    return start.manifest.ends_early and is_unchanged and not start.is_parent


def _restore(engine: Engine, start: Start, config: Config) -> None:
    saved, world = start.manifest, engine.world
    if saved.ranks != world.size:
        log.info("Moving the checkpoint from %d ranks to %d.", saved.ranks, world.size)
    if engine.objective.frozen_fingerprint != saved.frozen and not start.is_parent:
        raise RunError(
            f"The objective's frozen model is not the one that {start.run} trained with. Restore that model."
        )
    engine.zero.state.load(start.folder)
    if start.is_parent:
        log.info("Branched from step %d of %s.", saved.step, start.run)
    else:
        log.info("Resumed from step %d.", saved.step)
    for change in changed_settings(saved, config):
        log.log(logging.INFO if start.is_parent else logging.WARNING, "%s.", change)


def _callbacks(run: Run, text: Text, score_tasks: TaskScorer | None, start: Start | None) -> Callbacks:
    """Builds the run's callbacks. The built-in ones come first, so that the user's see their scores."""
    callbacks: list[Callback] = [Validation(run, text)] if run.config.validation.every else []
    if score_tasks:
        callbacks.append(TaskScores(run, score_tasks))
    callbacks += [callback(run) for callback in find_callbacks(run.config.callbacks.classes)]
    return Callbacks(run, callbacks, states=start.manifest.callbacks if start else {})


def _read_history(path: Path, tokens: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns the losses that were logged after this many tokens, and the last line of metrics with FLOPs, if any.

    A parent's losses on other data are not comparable, but its FLOPs still count.
    """
    lines = read_metrics(path)
    own = [line for line in lines if not tokens or line.get("tokens", 0) > tokens]
    losses = [{key: line.get(key) for key in ("step", "loss", "skipped")} for line in own]
    return losses, [line for line in lines if has_count(line)][-1:]
