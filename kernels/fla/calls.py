"""Translates the arguments that all of flash-linear-attention's ops share into a call of one of ours."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import check_tensor

Results = tuple[Tensor, Tensor | None]


class Call(NamedTuple):
    """The arguments about scale, states and documents, with the meanings that fla gives them."""

    scale: float | None
    initial_state: Tensor | None
    output_final_state: bool
    state_v_first: bool
    cu_seqlens: Tensor | None

    def run(
        self, op: Callable[..., Results], step: Callable[..., Results] | None, inputs: Sequence[Tensor], **options: Any
    ) -> Results:
        """Calls `op` on `inputs`, which start with q. It calls `step` instead if that is given and can take them."""
        q = inputs[0]
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        state = self._oriented(self.initial_state)
        is_one_token = q.ndim == 4 and q.shape[1] == 1 and self.cu_seqlens is None
        if (
            step
            and is_one_token
            and state is not None
            and not _needs_gradients(*inputs, state, *(options.get("gate") or ()))
        ):
            o, state = step(*inputs, state, scale, **options)
        else:
            o, state = op(*inputs, scale, state, self.output_final_state, self.cu_seqlens, **options)
        return o, self._oriented(state) if self.output_final_state else None

    def _oriented(self, state: Tensor | None) -> Tensor | None:
        """Converts states between our `[K, V]` and the caller's layout, in either direction."""
        return state.mT.contiguous() if state is not None and self.state_v_first else state


def refuse(**arguments: object) -> None:
    """Raises an error if any of these arguments, which we do not implement, is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"tnl's kernels do not implement `{name}`. Leave it out, or call fla's own op.")


def shaped(name: str, x: Tensor, shape: Sequence[int], like: Tensor) -> Tensor:
    """Returns x, after checking its shape. Our ops would read another shape as another kind of decay."""
    check_tensor(name, x, shapes=[tuple(shape)], device=like.device)
    return x


def no_decay(v: Tensor) -> Tensor:
    return torch.zeros(v.shape[2], device=v.device)


def _needs_gradients(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values)
