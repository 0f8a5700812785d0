"""Prints the kernels in which Triton lets a load overwrite shared memory that a Hopper matmul may still be reading.

Triton gives a pipelined tile one buffer too few if registers read it as well as a matmul. That is safe only while the
matmul ends within its own iteration of the loop.
"""

import gc
import json
import re
from itertools import groupby

from ahead_of_time import stop_at_allocation
from compile_presets import QUICK_FAMILIES, covering, kernel_of, preset_launches


def has_hazard(ttgir):
    """Tells whether a matmul stays in flight over the end of an iteration, on a buffer that registers read too."""
    buffers = {}
    for view, source in re.findall(r"(%\w+) = ttg\.memdesc_\w+ (%\w+)", ttgir):
        buffers[view] = buffers.get(source, source)
    in_registers = {buffers[view] for view in re.findall(r"ttg\.local_load (%\w+)", ttgir) if view in buffers}
    in_flight = set()
    for line in ttgir.splitlines():
        used = {buffers.get(name) for name in re.findall(r"%\w+", line)}
        if "warp_group_dot_wait" in line:
            in_flight = set() if "pendings = 0" in line else in_flight | used
        elif "copy_global_to_local" in line and used & in_flight & in_registers:
            return True
    return False


if __name__ == "__main__":
    gc.freeze()  # or each full collection, and the exit, would search the libraries
    stop_at_allocation()
    launches = sorted(preset_launches(90, "0.4b", QUICK_FAMILIES), key=kernel_of)
    chosen = [launch for _, of_one_kernel in groupby(launches, kernel_of) for launch in covering(list(of_one_kernel))]
    print(json.dumps(sorted({kernel_of(launch) for launch in chosen if has_hazard(launch.compile().asm["ttgir"])})))
