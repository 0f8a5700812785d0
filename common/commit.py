"""Finds the git commit of tnl's code. It imports nothing of tnl, because building a wheel runs this file by itself."""

import functools
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
STAMP = "COMMIT"  # Building a wheel writes this file into the package.


@functools.cache
def code_commit(root: Path = ROOT) -> str | None:
    """Returns the commit's hash, with `-dirty` after it if tracked files were changed, or None if it is not known."""
    if (root / STAMP).is_file():
        return (root / STAMP).read_text()
    if not (root / ".git").exists():  # Otherwise git would describe a repository that tnl was installed into.
        return None
    describe = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(describe, cwd=root, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
