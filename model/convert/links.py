"""Maps tnl's tensors ("ours") to those of another library's layout ("theirs"), and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Link(NamedTuple):
    """Pairs some of our tensors with those of theirs that hold the same weights.

    Each function takes one side's tensors in the order of their names, and returns the other side's.
    """

    ours: Sequence[str]
    theirs: Sequence[str]
    to_theirs: Callable[..., Sequence[Tensor]]
    to_ours: Callable[..., Sequence[Tensor]]

    def within(self, prefix: str) -> "Link":
        return self._replace(ours=[prefix + name for name in self.ours], theirs=[prefix + name for name in self.theirs])


def renamed(ours: str, theirs: str) -> Link:
    return Link([ours], [theirs], to_theirs=lambda x: [x], to_ours=lambda x: [x])


def halves(ours: str, first: str, second: str) -> Link:
    """Links one of our tensors to two of theirs, which are its upper and its lower half."""
    return Link([ours], [first, second], to_theirs=lambda x: x.chunk(2), to_ours=lambda *both: [torch.cat(both)])


SWIGLU_LINKS = [
    halves("mlp.up.weight", "mlp.gate_proj.weight", "mlp.up_proj.weight"),
    renamed("mlp.down.weight", "mlp.down_proj.weight"),
]


def model_links(blocks: Sequence[Sequence[Link]], norm_link: Callable[[str, str], Link] = renamed) -> list[Link]:
    """Returns the links of a whole model in transformers' usual layout, given the links of each block's sublayers."""
    links = [renamed(name, name) for name in (EMBEDDING, HEAD)]
    links.append(norm_link("model.norm.weight", "model.norm.weight"))
    norms = [
        norm_link("mixer_norm.weight", "input_layernorm.weight"),
        norm_link("mlp_norm.weight", "post_attention_layernorm.weight"),
    ]
    for layer, block in enumerate(blocks):
        links += [link.within(f"model.layers.{layer}.") for link in (*norms, *block)]
    return links


def conv1d_weight(taps: Tensor) -> Tensor:
    """Converts our filter `[taps, channels]`, whose first tap is the newest token's, to an `nn.Conv1d` weight."""
    return taps.flip(0).T[:, None]


def conv1d_taps(weight: Tensor) -> Tensor:
    """Converts the weight of a depthwise `nn.Conv1d` to our filter `[taps, channels]`."""
    return weight[:, 0].T.flip(0).contiguous()


def their_weights(links: list[Link], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts our tensors into theirs. Each gets storage of its own, as safetensors requires."""
    converted = {}
    for link in links:
        ours = [weights[name] for name in link.ours]
        for name, x in zip(link.theirs, link.to_theirs(*ours), strict=True):
            converted[name] = x if x is ours[0] else x.clone(memory_format=torch.contiguous_format)
    return converted


def our_weights(links: list[Link], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts their tensors into ours."""
    return {
        name: x
        for link in links
        for name, x in zip(link.ours, link.to_ours(*(weights[part] for part in link.theirs)), strict=True)
    }
