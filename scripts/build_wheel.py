"""The step of building a wheel that records the commit in it. setuptools loads this file outside the package."""

import runpy
from pathlib import Path

from setuptools.command.build_py import build_py


class BuildWithCommit(build_py):
    def run(self) -> None:
        super().run()
        names = runpy.run_path(str(Path(__file__).parents[1] / "common" / "commit.py"))
        stamp = Path(self.build_lib, "tnl", names["STAMP"])
        stamp.unlink(missing_ok=True)
        if not self.editable_mode and (commit := names["code_commit"]()):
            stamp.write_text(commit)
