"""The base class of callbacks, and the list of them that a run calls. docs/guides/plugins.md shows how to write one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ...common.errors import RunError
from ...common.options import options_of
from ...configs.schema import Config
from ..step.engine import Engine


@dataclass
class Run:
    """What a callback sees of a run."""

    config: Config
    path: Path  # the run folder
    engine: Engine  # It has the `model`, and the `world` of ranks.
    should_finish: bool = False  # If a callback sets this on any rank, the run saves and ends after this step.

    def is_due(self, step: int, every: int) -> bool:
        """Tells whether a step is the run's last or a multiple of `every`, which is never the case for 0."""
        return (every > 0 and step % every == 0) or step == self.config.train.steps


class Callback:
    """Runs on every rank after each step, before the step is logged and saved. Its time does not count against TGS.

    A nested dataclass `Options` declares config keys `callbacks.options.NAME`, whose values are in `self.options`.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.options = options_of(type(self), run.config.callbacks.options)
        self.state: dict[str, Any] = {}  # Checkpoints store rank 0's as JSON, and a resume gives it to every rank.

    def after_step(self, step: int, metrics: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Sees the step's metrics, including those of earlier callbacks, and may return more. Rank 0's are logged."""
        raise NotImplementedError

    def is_slow(self, step: int) -> bool:
        """Tells whether this step's call may take longer than `parallel.timeout_minutes`. All ranks must agree."""
        return False


class Callbacks:
    """A run's callbacks, in the order in which they are called.

    Args:
        states: what `states` gave for the checkpoint that the run continues from.
    """

    def __init__(self, run: Run, callbacks: list[Callback], states: Mapping[str, Any]) -> None:
        self.run = run
        self._callbacks = {f"{type(x).__module__}.{type(x).__qualname__}": x for x in callbacks}
        for name, callback in self._callbacks.items():
            callback.state |= states.get(name, {})

    def after_step(self, step: int, metrics: dict[str, Any]) -> None:
        """Calls each callback, and adds what it returns to `metrics`."""
        for name, callback in self._callbacks.items():
            for key, value in (callback.after_step(step, MappingProxyType(metrics)) or {}).items():
                if key in metrics:
                    raise RunError(f"The callback {name} returns the metric {key}, which exists. Rename it.")
                metrics[key] = value if isinstance(value, int) else float(value)
        if not self.run.engine.model.training:  # In eval mode, the next step would bypass the objective.
            self.run.engine.model.train()

    def is_slow(self, step: int) -> bool:
        return any(callback.is_slow(step) for callback in self._callbacks.values())

    def states(self) -> dict[str, Any]:
        """Returns a copy of each callback's state, by the name of its class."""
        states = {}
        for name, callback in self._callbacks.items():
            try:
                states[name] = json.loads(text := json.dumps(callback.state))
                if states[name] != callback.state and "NaN" not in text:
                    raise ValueError("a tuple would resume as a list, and a numeric key as a string")
            except (TypeError, ValueError) as error:
                raise RunError(f"The state of the callback {name} must be plain JSON data: {error}.") from None
        return {name: state for name, state in states.items() if state}
