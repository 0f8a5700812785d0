"""The seam through which a mixer multiplies, so that one `mix_fused` serves every precision."""

from torch import Tensor, nn

from ..layout import Layout
from ..mixer import Mixer, State


class Sublayer:
    """One pass through a mixer, from its normalised input to its output.

    This class calls the layers as they are. In FP8 training and in decoding, a subclass fuses each method with the norm
    before it or the residual sum after it. So a mixer calls `project` once, and returns what an output method gives,
    unchanged.
    """

    can_apply_silu = False

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def project(self, *layers: nn.Linear, silu: bool = False) -> list[Tensor]:
        """Each layer's result for the normalised input. With `can_apply_silu`, `silu` passes the first through it."""
        results = [layer(self._x) for layer in layers]
        self._dtype = results[0].dtype  # under autocast, not that of x
        return results

    def output(self, y: Tensor, layer: nn.Linear) -> Tensor:
        """`layer(y)`."""
        return layer(y)

    def gated_output(self, y: Tensor, gate: Tensor, norm: nn.RMSNorm, layer: nn.Linear) -> Tensor:
        """`layer(norm(y) * sigmoid(gate))`."""
        return layer((norm(y) * gate.sigmoid()).to(self._dtype))


class FusedMixer(Mixer):
    """A mixer whose first and last products go through a `Sublayer`, and so run in FP8 if the training does."""

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        """As `mix`, with the input behind `sublayer.project`."""
        raise NotImplementedError

    def step_fused(self, sublayer: Sublayer, layout: Layout, state: State) -> tuple[Tensor, State | None]:
        """Likewise for `step`."""
        return self.mix_fused(sublayer, layout, state, want_state=True)

    def mix(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        return self.mix_fused(Sublayer(x), layout, state, want_state)

    def step(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State | None]:
        if type(self).mix is not FusedMixer.mix and type(self).step_fused is FusedMixer.step_fused:
            return super().step(x, layout, state)
        return self.step_fused(Sublayer(x), layout, state)

    def steps_through_sublayer(self) -> bool:
        """Whether `step_fused` is all of a step: a subclass may have put something around it."""
        return all(getattr(type(self), name) is getattr(FusedMixer, name) for name in ("forward", "mix", "step"))
