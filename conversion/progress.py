"""Records which stages of a conversion are done, so that the same command goes on and another is refused."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common.errors import RunError, one_line
from ..common.files import write_json
from ..configs.keys import as_typed

FORMAT = "tnl-conversion"
VERSION = 1
RECORD = "conversion.json"


class Progress:
    """The contents of `conversion.json`. Each rank has the same, and one rank calls `save`.

    `stages` has an entry for each finished stage, with its `settings`, its `seconds` and what it found.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / RECORD
        self.teacher: dict[str, Any] | None = None
        self.weights: str | None = None  # a digest of the teacher's
        self.writing: Mapping[str, Any] | None = None  # the settings of the text that the teacher has begun to write
        self.stages: dict[str, dict[str, Any]] = {}
        self.out: str | None = None  # The export to this folder has begun, so an export that is there is ours.
        if self._path.exists():
            self._read()
        elif folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise RunError(f"{folder} holds files that are not a conversion's. Set another run.dir for its stages.")

    def check(self, teacher: dict[str, Any], settings: Mapping[str, Mapping[str, Any]]) -> None:
        """Refuses a command that names another teacher, or other `settings` for a stage that is done."""
        pairs: dict[str, tuple[Mapping, Mapping]] = {"it began": (self.teacher or teacher, teacher)}
        if "write" in settings and self.writing is not None:
            pairs["its teacher wrote"] = (self.writing, settings["write"])
        pairs |= {
            f"its stage {name} ran": (done["settings"], settings.get(name, {})) for name, done in self.stages.items()
        }
        for event, (then, now) in pairs.items():
            for key in sorted(key for key in {*then, *now} if then.get(key) != now.get(key)):
                was = f"with {key}={as_typed(then[key])}" if then.get(key) is not None else f"without {key}"
                raise RunError(
                    f"{self._path.parent} holds another conversion: {event} {was}. Repeat that, or set a new out and "
                    "run.dir. A later run can have settings of its own, as in distill.optimizer.lr."
                )
        self.teacher = teacher

    def save(self) -> None:
        record = {"format": FORMAT, "version": VERSION, "teacher": self.teacher, "stages": self.stages, "out": self.out}
        write_json(self._path, record | {"weights": self.weights, "writing": self.writing})

    def _read(self) -> None:
        try:
            record = json.loads(self._path.read_bytes())
            if record["version"] > VERSION:
                raise RunError(
                    f"{self._path} has format version {record['version']}, but this tnl reads up to {VERSION}. "
                    "Upgrade tnl."
                )
            self.teacher, self.stages, self.out = dict(record["teacher"]), dict(record["stages"]), record["out"]
            self.weights, self.writing = record["weights"], record["writing"]
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{self._path} is damaged: {one_line(error)}. Restore it, or set a new run.dir.") from None
