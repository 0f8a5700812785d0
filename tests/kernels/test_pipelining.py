"""Triton's software pipelining must not race with the asynchronous matmuls of Hopper."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from compile_hazards import has_hazard

LOOP = """
%view = ttg.memdesc_index %buffer[%slot]
%x = ttg.local_load %view token %arrived
%y = ttng.warp_group_dot %view, %w, %sum
%done = ttng.warp_group_dot_wait %y, %view, %w {{pendings = {} : i32}}
%next = ttg.memdesc_index %buffer[%later]
%sent = ttg.async_copy_global_to_local %pointers, %next
"""


@pytest.mark.slow
def test_no_load_overwrites_a_tile_that_a_matmul_still_reads():
    assert has_hazard(LOOP.format(1)) and not has_hazard(LOOP.format(0))
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).parents[1] / "compile_hazards.py"
    assert json.loads(subprocess.check_output([sys.executable, script], env=environment)) == []
