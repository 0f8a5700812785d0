import numpy as np
import pytest
import torch
from helpers import GPU

from tnl.kernels.sublayers.matrix import E4M3, E5M2


@pytest.fixture(autouse=True)
def true_rounding(monkeypatch):
    """Triton's interpreter loses the carry when it rounds to FP8, and does not saturate. A GPU rounds like this."""
    dtypes = {"fp8e4nv": E4M3, "fp8e5": E5M2, "fp16": torch.float16, "fp32": torch.float32}

    def convert(values, source, target, _):
        x = torch.from_numpy(np.array(values, ndmin=1)).view(dtypes[source.name]).float()
        largest = torch.finfo(dtypes[target.name]).max
        return x.clamp(-largest, largest).to(dtypes[target.name]).contiguous().view(torch.uint8).numpy()

    if not GPU:
        monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)
