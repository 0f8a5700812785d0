"""Sets a run up: takes its folder, starts or resumes its engine, and gives each part its section of the config."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..configs.schema import Config
from ..data.store.corpus import Corpus
from .feeding.feed import Feed
from .feeding.loader import Loader
from .feeding.text import Text
from .feeding.validation import RecallValidator, SetsValidator, Validator, validator_of
from .huggingface.lineage import inherited_lineage
from .planning.init_from import initial_weights
from .reporting.health import Health
from .reporting.metrics import Reporter
from .saving.checkpoints import Checkpoints, restore
from .saving.run_folder import RunFolder, read_metrics
from .saving.same_run import changed_settings
from .saving.start import Start
from .step.engine import Engine
from .world import World

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    """All that the loop works with."""

    config: Config  # resolved, with its run.dir
    path: Path
    engine: Engine
    feed: Feed
    loader: Loader
    validators: list[Validator | RecallValidator | SetsValidator]
    checkpoints: Checkpoints
    health: Health
    reporter: Reporter | None  # on rank 0
    step: int  # the last one taken
    tokens: int  # trained on so far


@contextmanager
def open_trainer(
    config: Config, world: World, text: Text, feed: Feed, sets: dict[str, Corpus], asked: Config
) -> Iterator[Trainer]:
    """The trainer at its newest checkpoint, at its parent's, or at its start. All ranks enter together."""
    with ExitStack() as stack:
        folder: RunFolder | None = None  # on rank 0

        def take_folder() -> Path:
            nonlocal folder
            folder = stack.enter_context(closing(RunFolder(config.run)))
            return folder.path

        path = world.on_main(take_folder)
        log.info("Folder:   %s", path)
        config = replace(config, run=replace(config.run, dir=str(path)))

        checkpoints = Checkpoints(path, config, text.mixture, world, asked, feed)
        own = checkpoints.find_resumable()
        start = Start(path, own, is_parent=False) if own else checkpoints.find_parent()
        if start:
            engine = _go_on(start, config, world)
        else:
            engine = Engine(config, world, weights=initial_weights(config, text.mixture))
        stack.callback(engine.close)
        saved, parent = (start.manifest, start.run if start.is_parent else None) if start else (None, None)
        checkpoints.lineage = inherited_lineage(config.run.init_from, saved, parent)
        stack.callback(checkpoints.close)  # while the folder is still held

        def start_folder() -> None:
            assert folder is not None
            folder.start(config, text.mixture.tokenizer_dir, step=own.step if own else 0)
            if start and start.is_parent:
                folder.start_branch(start.run, start.manifest.step, asdict(feed.origin))

        world.on_main(start_folder)
        train, place = config.train, engine.place
        yield Trainer(
            config=config,
            path=path,
            engine=engine,
            feed=feed,
            loader=Loader(feed.stream, train, place, config.data.shuffle_rows, config.run.seed, feed.origin),
            validators=[validator_of(text, config, place), SetsValidator(sets, train, place, config.validation.tokens)],
            checkpoints=checkpoints,
            health=Health(
                earlier=world.on_main(lambda: _losses_since(path, tokens=feed.origin.tokens)),
                vocab_size=config.model.vocab_size if train.max_diverged_steps else None,
            ),
            reporter=stack.enter_context(Reporter(folder, config)) if folder else None,
            step=start.manifest.step if start else 0,
            tokens=start.manifest.tokens if start else 0,
        )


def _go_on(start: Start, config: Config, world: World) -> Engine:
    saved = start.manifest
    engine = restore(start.run, saved, config, world)
    if start.is_parent:
        log.info("Branched from step %d of %s.", saved.step, start.run)
    else:
        log.info("Resumed from step %d.", saved.step)
    for change in changed_settings(saved, config):
        log.log(logging.INFO if start.is_parent else logging.WARNING, "%s.", change)
    return engine


def _losses_since(path: Path, tokens: int) -> list[dict[str, Any]]:
    """Those of a parent that read other text say nothing about this run's."""
    lines = [line for line in read_metrics(path) if not tokens or line.get("tokens", 0) > tokens]
    return [{key: line.get(key) for key in ("step", "loss", "skipped")} for line in lines]
