import interpreter
import pytest
import torch
from helpers import DEVICE, GPU, error

from tnl.kernels.dense import few_rows_triton
from tnl.kernels.dense.few_rows import Rows

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")
KINDS = {
    "plain": {},
    "norm": {"eps": 0.1},
    "norm with weights": {"eps": 1e-6, "weight": True},
    "gated norm": {"eps": 1e-6, "gate": True, "activation": "sigmoid"},
    "SGLU": {"gate": True},
    "SwiGLU": {"gate": True, "activation": "silu"},
}


def expected(rows, matrix):
    x = rows.x.double()
    if rows.eps is not None:
        x = x / (x.square().mean(1, keepdim=True) + rows.eps).sqrt()
    if rows.gate is not None:
        gate = rows.gate.double()
        x = x * {"none": gate, "sigmoid": gate.sigmoid(), "silu": gate * gate.sigmoid()}[rows.activation]
    return (x if rows.weight is None else x * rows.weight) @ matrix.double().T


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "dtype, bound", [(torch.float32, 1e-6), pytest.param(torch.bfloat16, 1e-2, marks=pytest.mark.gpu)]
)
def test_products_match_fp64(kind, count, dtype, bound):
    x, gate = torch.randn(count, 2 * 1100, device=DEVICE).to(dtype).chunk(2, 1)
    tensors = {"gate": gate, "weight": torch.randn_like(x[0])}
    rows = Rows(x, **{name: tensors.get(name, value) for name, value in KINDS[kind].items()})
    matrices = [torch.randn(outputs, 1100, device=DEVICE).to(dtype) for outputs in (9, 2, 5, 4)]
    for result, matrix in zip(few_rows_triton.matmuls(rows, matrices), matrices, strict=True):
        assert error(result, expected(rows, matrix)) < bound
    assert error(rows.computed() @ matrices[0].T, expected(rows, matrices[0])) < bound
    total = torch.full((count, 9), 30, dtype=dtype, device=DEVICE)
    few_rows_triton.add_matmul(rows, matrices[0], total)
    assert error(total, 30 + expected(rows, matrices[0])) < bound


@pytest.mark.skipif(GPU, reason="a GPU runs it in bf16 above")
@pytest.mark.parametrize("kind", ["plain", "norm with weights"])
def test_a_tile_of_rows_matches_fp64_in_the_interpreter(monkeypatch, kind):
    interpreter.compute_bf16_rightly(monkeypatch)
    monkeypatch.setattr(few_rows_triton, "_prepared", None)  # the way through cuBLAS
    x = torch.randn(7, 200).bfloat16()
    rows = Rows(x) if kind == "plain" else Rows(x, eps=0.1, weight=torch.randn_like(x[0]))
    matrices = [torch.randn(outputs, 200).bfloat16() for outputs in (70, 2, 5, 4)]
    for result, matrix in zip(few_rows_triton.matmuls(rows, matrices), matrices, strict=True):
        assert error(result, expected(rows, matrix)) < 1e-2
