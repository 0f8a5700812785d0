"""Latent attention's decoding step against a softmax in fp64."""

import pytest
import torch
from helpers import BOUND, DEVICE, GPU, PATHS, error

from tnl.kernels.latent.step import latent_step

SHAPES = [(3, 24, 6, 150), (17, 136, 16, 20), *([(8, 512, 64, 5000), (32, 1024, 64, 300)] if GPU else [])]


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
@pytest.mark.parametrize(("H", "rank", "shared", "capacity"), SHAPES)
def test_each_sequence_attends_to_its_own_latents_and_caches_the_new_one(
    nan_in_fresh_memory, backend, dtype, H, rank, shared, capacity
):
    positions = [0, capacity - 1] if H > 16 else [capacity // 2]  # A single sequence is split between programs.
    sizes = [
        (H, len(positions), rank + shared),
        (len(positions), rank + shared),
        (len(positions), capacity, rank + shared),
    ]
    q, latent, cache = (torch.randn(size, device=DEVICE).to(dtype) for size in sizes)
    q, expected = q.transpose(0, 1), cache.clone()
    o = latent_step(q, latent, cache, torch.tensor(positions, device=DEVICE), rank, scale=0.1, backend=backend)
    for row, position in enumerate(positions):
        expected[row, position] = latent[row]
        seen = expected[row, : position + 1].double()
        assert error(o[row], (0.1 * q[row].double() @ seen.T).softmax(1) @ seen[:, :rank]) < BOUND[dtype]
    assert torch.equal(cache, expected)
