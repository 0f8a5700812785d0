"""A whole layer of experts: its router, its routed experts and its shared one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import resolve_backend
from ..sublayers.matrix import WIDTH_MULTIPLE
from .exchange import add_remote_experts
from .op import add_experts
from .routing import Routing, route
from .rule import Rule


class Glus(NamedTuple):
    """The weights of E experts. Those of a single one may lack the first axis."""

    up: Tensor  # [E, 2 width, d]
    down: Tensor  # [E, d, width]

    def stacked(self) -> "Glus":
        """Returns views that have the first axis. To keep one would keep ZeRO-3 from freeing its weight."""
        return Glus(*(w if w.ndim == 3 else w[None] for w in self))


class Mixture(NamedTuple):
    """The tensors and settings of one layer. Calling it computes the layer in the dtype of its input."""

    router: Tensor  # [E, d]
    bias: Tensor  # [E]
    rule: Rule
    routed: Glus
    shared: Glus | None  # one expert, which every token uses
    shared_gate: Tensor | None  # [1, d]. The sigmoid of its product with a token weighs the shared expert.
    silu: bool
    backend: str
    group: str | None = None  # names the process group whose ranks each hold a share of the `routed` experts
    balancing_loss: Callable[[Routing], Tensor] | None = None

    def __call__(self, n: Tensor, base: Tensor | None = None) -> tuple[Tensor, Routing]:
        """Returns `base` plus the layer's output for the normalised tokens n `[N, d]`, and their routing."""
        device = n.device.type
        is_autocast = not n.is_meta and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_autocast else n.dtype
        backend = grouped_backend(self.backend, n.device, dtype, self.routed.down.shape[1:])
        wide = torch.promote_types(n.dtype, torch.float32)
        with torch.autocast("cpu" if n.is_meta else device, enabled=False):
            routing, gate = self.decide(F.linear(n.to(wide), self.deciding_rows().to(wide)), backend)
        n = n.to(dtype)
        if self.shared is not None:
            up, down = (w.to(dtype) for w in self.shared.stacked())
            base = add_experts(base, n, up, down, torch.zeros_like(gate, dtype=torch.int32), gate, self.silu, backend)
        up, down = (w.to(dtype) for w in self.routed)
        if self.group is None:
            return add_experts(base, n, up, down, routing.chosen, routing.weights, self.silu, backend), routing

        def own_experts(tokens: Tensor, chosen: Tensor, weights: Tensor, count: int) -> Tensor:
            return add_experts(None, tokens, up, down, chosen, weights, self.silu, backend, count)

        return add_remote_experts(base, n, routing, own_experts, self.group, backend), routing

    def step(self, n: Tensor, base: Tensor) -> Tensor:
        """Returns the first result of a call, in decoding. While few tokens share an expert, each reads its own."""
        backend = grouped_backend(self.backend, n.device, n.dtype, self.routed.down.shape[1:])
        are_few = (len(n) - 1) * self.rule.active <= len(self.router)
        if backend == "torch" or torch.compiler.is_compiling() or self.group or not are_few:
            return self(n, base)[0]
        from .step_triton import add_mixture_step

        return add_mixture_step(base, n, self)

    def deciding_rows(self) -> Tensor:
        """Returns the router's rows, followed by that of the shared expert's gate if it has one."""
        return self.router if self.shared_gate is None else torch.cat([self.router, self.shared_gate])

    def decide(self, logits: Tensor, backend: str) -> tuple[Routing, Tensor]:
        """Returns the routing and the shared expert's weight `[N, 1]`, from the tokens' products with those rows."""
        experts = self.router.shape[0]
        routing = route(logits[:, :experts], self.bias, self.rule, backend)
        if self.balancing_loss:  # It comes before the experts, as recomputation runs up to the last saved tensor.
            routing = routing._replace(loss=self.balancing_loss(routing))
        if self.shared_gate is None:
            return routing, torch.ones_like(logits[:, :1])
        return routing, logits[:, experts : experts + 1].sigmoid()


def kernels_fit(widths: tuple[int, ...]) -> bool:
    """Returns whether the Triton kernels take a model and experts of these widths."""
    return all(width % WIDTH_MULTIPLE == 0 for width in widths)


def grouped_backend(backend: str, device: torch.device, dtype: torch.dtype, widths: tuple[int, ...]) -> str:
    """Returns `"triton"` or `"torch"`, as `resolve_backend` does, for a model and experts of these widths."""
    if kernels_fit(widths):
        return resolve_backend(backend, device, dtype)
    if backend == "triton" and device.type != "meta":
        raise ValueError(
            f"The experts' Triton kernels need widths that are multiples of {WIDTH_MULTIPLE}, not {list(widths)}. "
            "Use backend='torch'."
        )
    return "torch"
