"""States the formulas of the gated delta rule, and the interface that its PyTorch and Triton paths both implement.

Let S be the state that enters a chunk, c the product of the decays up to each token, and `D[i, j] = c_i / c_j`
for i >= j. Row t of U is what token t adds to the state, `beta (v - k S)`:

    A = tril(beta K K^T * D, -1)     W = (I + A)^-1       P = Q K^T * D
    R = beta (V - c K S)             U = W R              O = c Q S + P U       S' = c_last S + (K c_last / c)^T U

The backward pass carries dS, the gradient of the state, against time:

    dR = W^T (P^T dO + (K c_last / c) dS')                dS = c_last dS' + (c Q)^T dO - (beta c K)^T dR

The gradient of A follows without differentiating the inverse W: `dA = -tril(dR U^T, -1)`.

With a decay for each key channel (KDA), c is a vector that scales the columns of Q and K and the rows of S. The decay
between two tokens then lies inside the sum over the channels, as in `P[i, j] = sum(q_i k_j c_i / c_j)`.

Any run of tokens acts on the state as `S -> M S + own`, with a *transition* M of `[K, K]`, and on its gradient as
`dS -> M^T dS + own`. That is how time is split exactly, between the programs of one GPU and between ranks.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..checks import check_bounds
from .forget_gate import ForgetGate

LARGEST_BETA = 2.0  # Up to this beta, and for keys no longer than 1, no token amplifies the old state.
LONGEST_KEY = 1.02  # This leaves room for the rounding of a key that was normalised in bf16.


class Call(NamedTuple):
    """The arguments of one call, with all tokens on one axis."""

    q: Tensor  # [N, G, K]
    k: Tensor  # [N, G, K]
    v: Tensor  # [N, H, V]
    log_decay: Tensor  # [N, H] in the dtype of the states, or [N, H, K] in any dtype
    beta: Tensor  # [N, H], in the dtype of the states
    cu_seqlens: Tensor
    scale: float
    normalize: bool
    weighted: bool = False  # whether v holds `beta v`
    gate: ForgetGate | None = None  # If there is one, in the dtype of the states, `log_decay` holds its logits.

    @property
    def is_per_channel(self) -> bool:
        return self.log_decay.ndim == 3


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor
    initial: Tensor | None
    log_rate: Tensor | None = None  # These two are those of the gate.
    bias: Tensor | None = None


class Passes(Protocol):
    """Runs the passes over one `Call`. States are `[documents, H, K, V]`, and None stands for zeros."""

    def forward(self, initial: Tensor | None, want_final: bool) -> tuple[Tensor, Tensor | None]:
        """Returns the outputs, and the final states if they are wanted."""

    def kept(self) -> list[Tensor]:
        """Returns the tensors that the forward pass saves for the backward pass."""

    def backward(self, initial: Tensor | None, do: Tensor, d_final: Tensor | None, want_initial: bool) -> Gradients:
        """Returns the gradient of each input, and that of the initial states if it is wanted."""

    def final_states(self, v: Tensor, initial: Tensor | None) -> Tensor:
        """Returns the final states alone, with these values in place of the call's."""

    def initial_gradients(self, do: Tensor) -> Tensor:
        """Returns the gradient of the initial states alone, from that of the outputs."""


def check_values(call: Call) -> None:
    """Refuses values outside their ranges. This would make the CPU wait for a GPU, so Triton has its own check."""
    if call.gate is None and not (call.log_decay <= 0).all():
        raise ValueError(
            f"log_decay must be at most 0 and not NaN, but reaches {call.log_decay.max():g}. For a slope s, pass -s."
        )
    if not ((call.beta >= 0) & (call.beta <= LARGEST_BETA)).all():
        found = f"{call.beta.min():g} to {call.beta.max():g}"
        raise ValueError(f"beta must be from 0 to {LARGEST_BETA:g} and not NaN, but is {found}. Take its sigmoid.")
    if not call.normalize:
        lengths = torch.linalg.vector_norm(call.k, dim=-1, dtype=call.beta.dtype)
        if (lengths > LONGEST_KEY).any():
            raise ValueError(
                f"Keys must have a length of at most 1, or the state grows without bound, but one has "
                f"{lengths.nan_to_num().max():.3g}. Normalise them, or pass normalize_qk=True."
            )
    check_bounds(call.cu_seqlens, total=len(call.v))
