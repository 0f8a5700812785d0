"""Saving and resuming. Every rank calls these together."""

import logging
from dataclasses import asdict
from pathlib import Path

from ..configs.schema import Config
from ..data.corpus import Corpus
from ..model.architecture import KERNEL_OPTIONS, Architecture
from . import checkpoint_files as files
from .checkpoint_files import Manifest
from .engine import Engine
from .errors import RunError
from .world import World

log = logging.getLogger(__name__)


def find_resumable(run: Path, config: Config, corpus: Corpus, world: World) -> Manifest | None:
    """The newest whole checkpoint, or None in a run that has saved nothing."""
    world.on_main(lambda: files.remove_leftovers(run))
    damaged: list[Path] = []
    for step in reversed(world.on_main(lambda: files.saved_steps(run))):
        folder = files.folder_of(run, step)
        faults = [fault for fault in world.on_all(lambda: files.find_damage(folder, world.rank, world.size)) if fault]  # noqa: B023
        if faults:
            log.warning("The checkpoint of step %d is damaged: %s.", step, faults[0])
            damaged.append(folder)
            continue
        manifest = files.read_manifest(folder)
        _check_same_run(run, manifest, config, corpus, world)
        world.on_main(lambda: list(map(files.set_aside, damaged)))
        return manifest
    if damaged:
        raise RunError(f"Every checkpoint in {run} is damaged. Restore one, or set another run.dir to start again.")
    return None


def load(engine: Engine, run: Path, manifest: Manifest) -> None:
    folder = files.folder_of(run, manifest.step)
    engine.deepspeed.load_checkpoint(str(folder.parent), folder.name)
    engine.apply_settings()


def save(engine: Engine, run: Path, step: int, tokens: int, corpus: Corpus) -> None:
    world, config, final = engine.world, engine.config, files.folder_of(run, step)
    partial = final.parent / ".partial" / final.name
    engine.deepspeed.save_checkpoint(str(partial.parent), partial.name, save_latest=False)
    names = world.on_main(lambda: sorted(path.name for path in partial.iterdir()))
    mine = names[world.rank :: world.size]
    shares = world.on_all(lambda: {name: files.describe_file(partial / name, sync=True) for name in mine})
    described = {name: entry for share in shares for name, entry in share.items()}
    manifest = Manifest(step, tokens, world.size, asdict(config), corpus.fingerprint, corpus.tokenizer_fingerprint, described)
    world.on_main(lambda: files.commit(partial, final, manifest))
    world.on_main(lambda: files.prune(run, config.checkpoint.keep_last, config.checkpoint.keep_every))


def _check_same_run(run: Path, saved: Manifest, config: Config, corpus: Corpus, world: World) -> None:
    then, now = saved.config, asdict(config)
    then = then | {"model": asdict(Architecture(**then["model"]))}  # options added since have their defaults
    keys = [("model", name) for name in now["model"] if name not in KERNEL_OPTIONS]
    keys += [("run", "seed"), ("train", "precision"), ("parallel", "zero_stage")]
    changes = [f"{a}.{b} was {then[a][b]} and is now {now[a][b]}" for a, b in keys if then[a][b] != now[a][b]]
    if saved.tokenizer != corpus.tokenizer_fingerprint:
        changes.append(f"the tokenizer is not the same (data.tokenizer was {then['data']['tokenizer'] or 'not set'})")
    elif saved.corpus != corpus.fingerprint:
        changes.append(f"the corpus has other tokens (data.path was {then['data']['path'] or 'not set'})")
    if saved.ranks != world.size:
        changes.append(f"it had {saved.ranks} ranks and now has {world.size}")
    if changes:
        raise RunError(
            f"{run} holds another run: {'; '.join(changes)}. Restore those settings to resume it, or set a new run.dir."
        )
