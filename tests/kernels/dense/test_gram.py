import pytest
import torch
from helpers import DEVICE, GPU, error

from tnl.kernels.dense import gram_triton
from tnl.training.optimizers.muon import orthogonalise

DTYPE = torch.bfloat16 if GPU else torch.float32
LARGE = [(3, 1024, 2816), (3, 2816, 1024), (2, 1000, 1001)] if GPU else []


@pytest.mark.parametrize("shape", [(1, 1, 5), (2, 150, 40), *LARGE])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_gram_matrix_and_its_polynomial_are_right_and_symmetric(shape, is_transposed):
    x = (torch.randn(shape, device=DEVICE) * shape[2] ** -0.5).to(DTYPE)
    x = x.mT.contiguous().mT if is_transposed else x
    gram = gram_triton.gram(x)
    wide, identity = gram.double(), torch.eye(shape[1], device=DEVICE)
    assert error(gram, x.double() @ x.double().mT) < (4e-3 if GPU else 1e-6)
    assert error(gram_triton.polynomial(gram, 2.0, -5.0, 3.0), 2 * wide @ wide - 5 * wide + 3 * identity) < (
        4e-3 if GPU else 1e-5
    )
    assert torch.allclose(gram, gram.mT, atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 24, 40), (2, 40, 24), *LARGE])
def test_muon_is_as_close_to_fp64_on_triton_as_in_pytorch(shape):
    x = torch.randn(shape, device=DEVICE).to(DTYPE)
    exact = orthogonalise(x.double(), 0.7, "torch")
    ours, plain = (error(orthogonalise(x, 0.7, backend), exact) for backend in ("triton", "torch"))
    assert ours < max(1.5 * plain, 1e-5)
