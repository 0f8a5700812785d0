"""Logs metrics to wandb, without ever prompting, and without letting a failure of wandb stop a run."""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from ...common.files import write_text
from ...configs.schema import Wandb

log = logging.getLogger(__name__)

ID_FILE = "wandb-id"
RUN_ID = re.compile(r"[\w.=+-]{1,128}")
NOT_UTF8 = re.compile(r"[\udc80-\udcff]")  # Python decodes a path's invalid bytes to these surrogates.
LOCAL_MODES = ("offline", "dryrun", "disabled")  # These modes of wandb need no login.


class Tracker:
    """Logs to one wandb run per folder, however often the run is resumed."""

    def __init__(self, settings: Wandb, folder: Path, config: dict[str, Any], x_axis: str) -> None:
        self._run: Any = None
        mode = choose_mode(settings.mode)
        for attempt in {"disabled": (), "online": ("online", "offline")}.get(mode, (mode,)):
            try:
                self._run = _start(settings, attempt, folder, config, x_axis)
                log.info("wandb: %s", f"offline, in {folder / 'wandb'}" if attempt in LOCAL_MODES else self._run.url)
                break
            except Exception as error:  # wandb's errors and the network's have no common base class.
                log.warning("wandb did not start %s: %s", attempt, error)

    def log(self, metrics: dict[str, Any]) -> None:
        """Logs metrics that include the x axis. wandb's own step cannot go back, so it would drop repeated steps."""
        if self._run is not None:
            with self._detaching_on_error("wandb failed, and gets no more metrics"):
                self._run.log(metrics)

    def close(self, failed: bool = False) -> None:
        if self._run is not None:
            with self._detaching_on_error("wandb failed to finish"):
                self._run.finish(exit_code=int(failed))

    @contextmanager
    def _detaching_on_error(self, warning: str) -> Iterator[None]:
        """Stops using wandb after an error. A SIGTERM to the job kills its service, and it would fail again at exit."""
        import wandb

        try:
            yield
        except Exception as error:
            log.warning("%s: %s", warning, error)
            self._run = None
            with suppress(Exception, SystemExit):  # The cause of a failure here has just been logged.
                wandb.teardown(exit_code=1)


def choose_mode(mode: str) -> str:
    """Returns the mode to start in. `auto` follows wandb's own setting, and without a login the run is offline."""
    if mode in LOCAL_MODES:
        return mode
    try:
        chosen, can_start = _ask_wandb(mode)
    except Exception as error:
        log.warning("wandb stays offline, because it cannot use its settings: %s", error)
        return "offline"
    if can_start:
        return chosen
    if mode != "auto" or os.environ.get("WANDB_MODE"):
        log.warning("wandb stays offline, because you are not logged in. Run `wandb login`.")
    return "offline"


def _ask_wandb(mode: str) -> tuple[str, bool]:
    """Resolves `auto` to wandb's own mode, and also returns whether that mode can start. It contacts no server."""
    import wandb

    session = wandb.setup().settings
    own_mode, own_silence = session.mode, session.silent
    chosen = own_mode if mode == "auto" else mode
    if chosen in LOCAL_MODES:
        return chosen, True
    session.mode = "online"  # In any other mode, wandb reports no login.
    session.silent = True  # Otherwise wandb would fetch the user's name for a greeting.
    try:
        return chosen, wandb.login(prompt=False, verify=False)
    finally:
        session.mode = own_mode
        session.silent = own_silence


def _start(settings: Wandb, mode: str, folder: Path, config: dict[str, Any], x_axis: str) -> Any:
    import wandb

    if NOT_UTF8.search(str(folder)):
        raise ValueError("it takes only a folder whose path is UTF-8. Rename the folder.")
    run = wandb.init(
        project=settings.project,
        entity=settings.entity,
        name=folder.name,
        id=_run_id(folder / ID_FILE),
        resume="allow" if mode == "online" else None,
        dir=folder,
        config=config,
        mode=cast(Any, mode),  # It may be one of wandb's modes that we do not list.
        settings=wandb.Settings(silent=True, console="off", init_timeout=30, finish_timeout=60),
    )
    run.define_metric("*", step_metric=x_axis)
    return run


def _run_id(path: Path) -> str:
    """Reads the wandb run id from `path`, or else generates one and stores it there."""
    if path.exists():
        stored = path.read_text(encoding="utf-8-sig", errors="replace").strip()
        if RUN_ID.fullmatch(stored):
            return stored
        log.warning("%s is damaged, so a new wandb run starts. To continue the old one, write its id there.", path)
    run_id = secrets.token_hex(6)
    write_text(path, run_id)
    return run_id
