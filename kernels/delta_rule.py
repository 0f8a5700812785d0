"""The gated delta rule of Gated DeltaNet (arXiv 2412.06464): linear attention in which a key replaces its old value.

With a decay for each channel of the keys, it is Kimi Delta Attention (KDA, arXiv 2510.26692).

The function here checks its arguments and hands them to `delta/op.py`. `delta/passes.py` has the formulas.
"""

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import check_grouped_qkv, check_initial_state, check_tensor, document_bounds
from .delta.forget_gate import ForgetGate, check_log_decay
from .delta.op import delta_rule
from .delta.settings import MAX_HEAD_SIZE
from .derivatives import refuse_gradient
from .lightning.split import Split


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    scale: float = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
    *,
    normalize_qk: bool = False,
    v_is_weighted: bool = False,
    gate: ForgetGate | None = None,
    split: Split | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes `S_t = (I - beta_t k_t^T k_t) diag(a_t) S_{t-1} + beta_t k_t^T v_t` and `o_t = scale q_t S_t`.

    The decay is `a = exp(log_decay)`. Gradients flow to q, k, v, the decay, its gate, beta and the initial state, from
    the outputs and the final state.

    Args:
        q, k: `[B, T, G, K]`, where G divides H: neighbouring value heads share a key head. A key's norm is at most 1.
        v: `[B, T, H, V]`.
        log_decay: `[H]`, `[B, T, H]`, or `[B, T, H, K]` for a decay per key channel. At most 0; `-inf` resets the
            state. Decays per channel are fastest down to -5, and just as exact below that.
        beta: `[B, T, H]`, from 0 to 2. At 1, a key of norm 1 replaces all of its old value.
        scale: the factor on q. To learn one, multiply the outputs by it.
        initial_state: `[N, H, K, V]`, where N is B or the number of documents. Zero if absent.
        output_final_state: whether to compute the final states.
        cu_seqlens: `[N + 1]` integers that rise from 0 to T and cut one row (B = 1) into independent documents.
        backend: `"triton"`, `"torch"`, or `"auto"`: Triton on an NVIDIA GPU, else PyTorch.
        normalize_qk: first make each query and key `x / sqrt(|x|^2 + 1e-6)`, so that they may have any norm.
        v_is_weighted: v already holds `beta v`, so beta only erases. The backward pass then needs no copy of v.
        gate: `log_decay` holds the logits `[B, T, H, K]` of this gate, and the decays themselves are never stored.
        split: for sequence parallelism, how these tokens join those of other ranks.

    Returns:
        The outputs `[B, T, H, V]`, and the final states `[N, H, K, V]` in fp32, or None.
    """
    check_grouped_qkv(q, k, v)
    B, T, H, V = v.shape
    K = k.shape[3]
    check_log_decay(log_decay, gate, (B, T, H, K), q)
    check_tensor("beta", beta, shapes=[(B, T, H)], device=q.device)
    if isinstance(scale, Tensor) and torch.is_grad_enabled():
        refuse_gradient("scale", scale)
    cu_seqlens = document_bounds(q, cu_seqlens)
    backend = resolve_backend(backend, q.device, q.dtype)
    if backend == "triton" and max(K, V) > MAX_HEAD_SIZE:
        raise ValueError(f"Triton takes K and V up to {MAX_HEAD_SIZE}, not {K} and {V}. Use backend='torch'.")
    if split is not None and (initial_state is not None or output_final_state):
        raise ValueError("Rows that are split between ranks take no initial state and give no final one")

    state_dtype = torch.promote_types(q.dtype, torch.float32)
    if initial_state is not None:
        check_initial_state(initial_state, shape=(cu_seqlens.shape[0] - 1, H, K, V), device=q.device)
        initial_state = initial_state.to(state_dtype)
    if log_decay.ndim < 4:
        log_decay = log_decay.to(state_dtype).expand(B, T, H)
    inputs = [x.flatten(0, 1) for x in (q, k, v, log_decay, beta.to(state_dtype))]
    log_rate, bias, floor = (None, None, None) if gate is None else gate.to(state_dtype)
    wants_gradients = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (*inputs, initial_state, log_rate, bias)
    )
    first, last, continues = (None, None, None) if split is None else split.edges
    o, final, *_ = delta_rule(
        *inputs,
        cu_seqlens=cu_seqlens,
        initial=initial_state,
        log_rate=log_rate,
        bias=bias,
        first=first,
        last=last,
        continues=continues,
        group=None if split is None else split.group,
        floor=floor,
        scale=float(scale),
        normalize=normalize_qk,
        weighted=v_is_weighted,
        backend=backend,
        want_final=output_final_state,
        want_gradients=wants_gradients,
    )
    return o.view(v.shape), final if output_final_state else None
