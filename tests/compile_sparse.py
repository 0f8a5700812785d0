"""Compiles sparse attention for a GPU that is not there, and prints the most shared memory that each kernel needs.

usage: compile_sparse.py CAPABILITY
"""

import json
import sys

import torch
from ahead_of_time import compile_launches, stop_at_allocation

from tnl.kernels.sparse import attention_triton, selection_triton, step_triton
from tnl.kernels.sparse.budget import Budget

BUDGET = Budget(window=1024, picks=16, block=64)
HEADS = [(128, torch.bfloat16), (256, torch.bfloat16), (256, torch.float32)]  # Each has launch settings of its own.


def launch_all():
    start, stop = torch.zeros(64).int(), torch.arange(1, 65).int()
    for size, dtype in HEADS:
        q = torch.zeros(64, 2, size, dtype=dtype)
        picks = selection_triton.pick(q, q, start, stop, BUDGET).fill_(-1)
        results = attention_triton.forward(q, q, q, picks, start, stop, BUDGET)
        attention_triton.backward(q, q, q, q, *results, picks, start, stop, BUDGET)
        cache, positions = q.new_zeros(64, 1, 4, size), start.long()
        step_triton.launch(q, cache, selection_triton.pick_in_cache(q, cache, positions, BUDGET), positions, BUDGET)


if __name__ == "__main__":
    stop_at_allocation()
    kernels = compile_launches(launch_all, int(sys.argv[1]))
    print(json.dumps({k.src.name: k.metadata.shared for k in sorted(kernels, key=lambda k: k.metadata.shared)}))
