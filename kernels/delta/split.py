"""Runs the gated delta rule over rows that are split between ranks, each of which holds one slice of every row.

A slice acts on the state as `S -> M S + own`, where M is 0 if a document starts in it. Each rank computes its M and
`own`, one all-gather shares them, and all ranks then sweep at the same time. The backward pass mirrors this with dS.
"""

import torch
from torch import Tensor

from ..lightning.split import Edges, earlier_messages
from .passes import Call, Passes


def row_transitions(passes: Passes, call: Call, edges: Edges) -> Tensor:
    """Returns each row's M, `[rows, H, K, K]`. That is its final state if it starts from I and all values are zeros."""
    total, H, _ = call.v.shape
    K = call.k.shape[2]
    identity = torch.eye(K, dtype=call.beta.dtype, device=call.k.device).repeat(len(call.cu_seqlens) - 1, H, 1, 1)
    transitions = passes.final_states(call.v.new_zeros(K).expand(total, H, K), initial=identity)
    no_document_starts = edges.continues & (edges.first == edges.last)
    return torch.where(no_document_starts[:, None, None, None], transitions[edges.last], 0)


def arriving_states(passes: Passes, call: Call, transitions: Tensor, edges: Edges, group: str) -> Tensor:
    """Returns the state that the earlier ranks hand to each row. A rank hands on that of a row's last document."""
    own = passes.final_states(call.v, initial=None)[edges.last]
    return _pass_along(own, transitions, group, reverse=False)


def final_gradients(passes: Passes, do: Tensor, transitions: Tensor, edges: Edges, group: str) -> Tensor:
    """Returns the gradient of each document's final state, from the outputs of the later ranks.

    dS enters a row through its last document. It leaves through the first, if that began on an earlier rank.
    """
    d_initial = passes.initial_gradients(do)
    own = torch.where(edges.continues[:, None, None, None], d_initial[edges.first], 0)
    arriving = _pass_along(own, transitions.mT, group, reverse=True)
    return torch.zeros_like(d_initial).index_copy(0, edges.last, arriving)


def _pass_along(own: Tensor, M: Tensor, group: str, reverse: bool) -> Tensor:
    """Returns the state that reaches this rank through the earlier ones, or through the later with `reverse`."""
    S = torch.zeros_like(own)
    for message in earlier_messages(torch.cat([own, M], -1), group, reverse):  # One collective carries both.
        their_own, their_M = message.split([own.shape[-1], M.shape[-1]], -1)
        S = their_own + their_M @ S
    return S
