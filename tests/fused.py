"""What the tests of the fused sublayers share, in the model's dtype and in FP8."""

import torch
from families import RECURRENCES
from helpers import gradients

from tnl.kernels.lightning.settings import SLOPE_STEPS, SLOPE_ZERO
from tnl.kernels.sublayers import reference

FAMILIES = {
    "tnl": ["model=tnl_tiny"],
    "llama": ["model=llama_tiny", "model.vocab_size=389"],
    "selective": ["model=selective_tiny", "model.learn_lrpe=true", "model.gate_rank=5"],
    "qkvu": ["model=qkvu_tiny", "model.decay=per_token"],
    "windowed": ["model=windowed_tiny", "model.mixers=[linear,softmax]", "model.window=40", "model.norm=rms"],
    "values": ["model=llama_tiny", "model.value_embeddings=true"],
    "gated_states": ["model=delta_tiny", "model.mixers=[delta,mamba2]"],
    "kda": ["model=kda_hybrid_tiny", "model.mixers=[kda,mla]"],
    "hgrn": ["model=hgrn_tiny"],
    "recurrences": RECURRENCES,
    "tnn": ["model=tnn_tiny", "data.reset_documents=false"],
}


def loss_and_gradients(model, tokens=67, z_loss=0.0):
    ids = torch.randint(384, (2, tokens), generator=torch.Generator().manual_seed(1)).to(model.device)
    targets = ids.roll(1).masked_fill(ids < 40, -100)
    value = model.train()(ids, targets=targets, loss_of=lambda x: model.head_loss(x, targets.flatten(), z_loss)).loss
    return value, gradients(model, value)


def keep_exact_slope(monkeypatch):
    """Makes the PyTorch steps store SiLU's derivative in fp32, and not in one byte."""
    silu_matmul = reference.silu_matmul

    def finer_silu_matmul(a, b, dtype, want_slope):
        slope = reference._silu_slope(reference.matmul(a, b, dtype))
        return silu_matmul(a, b, dtype, want_slope)[0], slope * SLOPE_STEPS + SLOPE_ZERO

    monkeypatch.setattr(reference, "silu_matmul", finer_silu_matmul)
