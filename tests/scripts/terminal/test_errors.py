import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tnl.common.errors import UserError
from tnl.scripts.terminal.errors import plain_errors


def fail(error):
    raise error


FAULTS = {
    "any user error": (lambda: fail(UserError("Do this.")), "Do this"),
    "full disk": (lambda: fail(OSError(errno.ENOSPC, "No space left", "a/b")), "a/b: No space left. Make room"),
    "full disk in Rust": (lambda: fail(Exception("No space left on device (os error 28)")), "No space.*Make room"),
    "permission": (lambda: fail(PermissionError(errno.EACCES, "Denied", "a")), "a: Denied. .*permissions"),
    "no folder": (lambda: Path(__file__, "x").read_text(), r"test_errors\.py/x: Not a directory. Check"),
    "no number": (lambda: fail(OSError("It broke.\nBadly.")), "It broke. Badly. Check"),
    "Python's memory": (lambda: bytearray(2**62), "Out of memory.*Lower"),
    "a CPU's memory": (lambda: torch.empty(2**60), "Out of memory.*Lower"),
    "no memory is enough": (lambda: torch.empty(2**62, 8), "Out of memory.*Lower"),
    "a GPU's memory": (lambda: fail(torch.OutOfMemoryError("CUDA out of memory.\nMore.")), "Out of memory.*Lower"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_outside_the_program_is_one_line_with_its_cause_and_fix(fault):
    cause, message = FAULTS[fault]
    with pytest.raises(SystemExit, match=rf"^Error: .*{message}.*\Z"), plain_errors():
        cause()


def test_a_bug_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="size"), plain_errors():
        torch.ones(2) + torch.ones(3)


def run_help(stdout, unbuffered):
    environment = os.environ | {"PYTHONUNBUFFERED": "1" if unbuffered else ""}
    command = [sys.executable, "-P", "-m", "tnl.scripts.cli", "--help"]
    result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("unbuffered", [False, True])
def test_output_that_nobody_reads_is_one_line(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        assert run_help(pipe, unbuffered).startswith("Error: Broken pipe")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_output_to_a_full_disk_is_one_line():
    with open("/dev/full", "w") as full:
        assert run_help(full, unbuffered=False).startswith("Error: No space left")
