"""A copy in host memory keeps the values that its original had."""

import pytest
import torch

from tnl.artifacts.checkpoint.tensors import Snapshot
from tnl.training.saving.host_copies import HostCopies


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_copy_ignores_later_changes_and_reuses_its_memory(device):
    copies, addresses = HostCopies(), []
    for _ in range(2):
        flat = torch.randn(5000, device=device)
        tensors = {"odd": flat[:3].bfloat16(), "view": flat[1000:1600].view(30, 20), "scalar": flat[7]}
        expected = {name: x.to("cpu", copy=True) for name, x in tensors.items()}
        copy = copies.copy(Snapshot({"file": tensors}, entries={})).files["file"]
        flat.zero_()
        torch.testing.assert_close(copy, expected, rtol=0, atol=0)
        assert copies.bytes == 64 + 2432 + 64  # Each tensor is padded to 64 bytes.
        assert copy["view"].is_pinned() == (device == "cuda")
        addresses.append(copy["view"].data_ptr())
    assert addresses[0] == addresses[1]
    copies.close()
    assert not copy["view"].is_pinned()
