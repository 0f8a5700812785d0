"""The interface through which a mixer or a feed-forward layer runs its large matmuls, in any precision."""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.dense.glu import glu, glu_linear
from ..component import Component
from ..feed_forward import Auxiliary, FeedForward
from ..layout import Layout
from ..mixer import Mixer, State


class Sublayer:
    """One pass through a mixer or a feed-forward layer, from its normalised input to its output.

    This class calls the linear layers as they are. The subclasses for training and for decoding fuse each matmul with
    the norm before it or the residual sum after it. A layer must therefore call `project` once and return the result of
    an output method unchanged, or else return the result of `glu` or `experts` unchanged.
    """

    can_apply_silu = False
    _sum: Tensor | None = None  # in a subclass, the residual stream that an output method returned

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def project(self, *layers: nn.Linear, silu: bool = False) -> list[Tensor]:
        """Applies each layer to the normalised input. If `can_apply_silu`, `silu` applies SiLU to the first result."""
        results = [layer(self._x) for layer in layers]
        self._dtype = results[0].dtype  # under autocast, this is not the dtype of x
        return results

    def can_join(self, *layers: nn.Linear) -> bool:
        """Returns whether `project_and_attend` and `project_and_rotate` take these layers."""
        return False

    def project_and_attend(self, *layers: nn.Linear, log_decay: Tensor, cu_seqlens: Tensor) -> list[Tensor]:
        """Does the work of `project` with SiLU, and replaces the first result, qkv, by its Lightning Attention."""
        raise NotImplementedError

    def project_and_rotate(self, *layers: nn.Linear, waves: Tensor) -> list[Tensor]:
        """Does the work of `project`, and replaces the first result, qkv, by the three results of `rotate_qkv`."""
        raise NotImplementedError

    def output(self, y: Tensor, layer: nn.Linear) -> Tensor:
        """Computes `layer(y)`."""
        return layer(y)

    def gated_output(self, y: Tensor, gate: Tensor, norm: nn.RMSNorm | None, layer: nn.Linear) -> Tensor:
        """Computes `layer(norm(y) * sigmoid(gate))`, or the same without a norm."""
        return layer(((y if norm is None else norm(y)) * gate.sigmoid()).to(self._dtype))

    def low_rank_gated_output(
        self, y: Tensor, gate: Tensor, gate_up: nn.Linear, norm: nn.RMSNorm, layer: nn.Linear
    ) -> Tensor:
        """Computes `layer(norm(y) * sigmoid(gate_up(gate)))`."""
        return self.gated_output(y, gate_up(gate), norm, layer)

    def glu(self, up: nn.Linear, down: nn.Linear, silu: bool, backend: str = "auto") -> Tensor:
        """Computes `down(f(a) * b)`, where `[a, b]` is `up` of the normalised input, and f is SiLU or the identity."""
        halves = up(self._x)
        # The fused op reads the weight itself, which would bypass an adapter or autocast around `down`.
        if torch.compiler.is_compiling() and type(down) is nn.Linear and halves.dtype == down.weight.dtype:
            return glu_linear(halves, down.weight, silu, backend)
        return down(glu(halves, silu))

    def experts(self, mixture: Any) -> tuple[Tensor, Any]:
        """Computes a `Mixture` of `kernels/experts/` from the normalised input, and returns its `Routing` too."""
        return mixture(self._x)

    def check_returned(self, x: Tensor, layer: Component) -> None:
        """Refuses a layer that changed an output after a subclass had added the residual stream to it."""
        if torch.compiler.is_compiling() or (
            self._sum is not None and x.untyped_storage() is self._sum.untyped_storage()
        ):
            return
        raise ValueError(
            f"{type(layer).__name__} must return the result of its sublayer's output method unchanged, because on "
            "fused kernels that includes the residual stream. Do the rest of its work before that call."
        )


class FusedMixer(Mixer):
    """A mixer whose first and last matmuls go through a `Sublayer`, and so run in FP8 if the training does."""

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        """Does the work of `mix`, and reads its input through `sublayer.project`."""
        raise NotImplementedError

    def step_fused(self, sublayer: Sublayer, layout: Layout, state: State) -> tuple[Tensor, State | None]:
        """Does the work of `step`, and reads its input through `sublayer.project`."""
        return self.mix_fused(sublayer, layout, state, want_state=True)

    def mix(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        return self.mix_fused(Sublayer(x), layout, state, want_state)

    def step(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State | None]:
        if type(self).mix is not FusedMixer.mix and type(self).step_fused is FusedMixer.step_fused:
            return super().step(x, layout, state)
        return self.step_fused(Sublayer(x), layout, state)


class FusedFeedForward(FeedForward):
    """A feed-forward layer whose large matmuls go through a `Sublayer`, and so run in FP8 if the training does."""

    def forward_fused(self, sublayer: Sublayer, layout: Layout) -> tuple[Tensor, Auxiliary | None]:
        """Does the work of `forward`, and reads its input through `sublayer.project` or `sublayer.glu`."""
        raise NotImplementedError

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Auxiliary | None]:
        return self.forward_fused(Sublayer(x), layout)


def is_fused(layer: Component, decoding: bool = False) -> bool:
    """Returns whether a layer's fused method is all that it computes. A subclass may have put more around it."""
    if isinstance(layer, FusedMixer):
        methods = ("forward", "mix", "step") if decoding else ("forward", "mix")
        return all(getattr(type(layer), name) is getattr(FusedMixer, name) for name in methods)
    return type(layer).forward is FusedFeedForward.forward
