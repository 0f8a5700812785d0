"""Parses the arguments of transformers' causal models, and refuses those that a recurrent model cannot honour."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .decoding.cache import TnlCache
from .layout import cut_rows, packed_documents, real_tokens

BOUNDARY_KEYWORDS = ("cu_seq_lens_q", "seq_idx")  # what padding-free collators send beside, or for, position_ids


class Documents(NamedTuple):
    """What a caller has said about the tokens of rows `[B, T]`."""

    mask: Tensor | None  # [B, T] or wider: which tokens are no padding
    packing: Tensor | None  # `cu_seqlens` over those tokens, if some row holds several documents


def refuse_impossible(config: Any, keywords: dict[str, Any]) -> None:
    """Refuses a request, by keyword or in the config, for attention weights, two-way attention or router logits."""
    if keywords.get("output_attentions", config.output_attentions):
        raise ValueError("This model forms no attention weights, so it has none to return. Remove output_attentions.")
    if keywords.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError("This model's state only runs forwards, so no token can see a later one. Remove is_causal.")
    if config.experts and keywords.get("output_router_logits", getattr(config, "output_router_logits", False)):
        raise ValueError(
            "This model computes its own balancing loss, and returns no router logits. TRL's trainers ask for them to "
            "compute Mixtral's loss instead, and cannot add this model's. To keep the experts balanced, fine-tune with "
            "`tnl train` or transformers' Trainer, without output_router_logits. To use TRL with no balancing loss, "
            "set router_aux_loss_coef=0.0 in the trainer's config, such as SFTConfig."
        )


def given_cache(past_key_values: Any, cache: Any) -> TnlCache | None:
    """Returns the cache under either of the names that transformers has had for it."""
    given = past_key_values if cache is None else cache
    if given is not None and not hasattr(given, "offsets"):  # each export has a TnlCache class of its own
        raise TypeError(f"This model cannot use a {type(given).__name__}. Pass use_cache=True, and it makes its own.")
    return given


def only_pads(mask: Tensor | None, position_ids: Tensor | None, keywords: dict[str, Any]) -> bool:
    """Returns whether these arguments say nothing about the rows but where their padding is."""
    names_documents = position_ids is not None or any(keywords.get(name) is not None for name in BOUNDARY_KEYWORDS)
    return not names_documents and (mask is None or mask.ndim != 4)


def find_documents(
    rows: Tensor, mask: Tensor | None, position_ids: Tensor | None, cache: TnlCache | None, keywords: dict[str, Any]
) -> Documents:
    """Finds the padding and the documents of rows `[B, T, d]`, from the most explicit argument that names them."""
    if only_pads(mask, position_ids, keywords):
        return Documents(mask, packing=None)
    shape = rows.shape[:2]
    seen = None if cache is None else cache.offsets
    packing = None
    if mask is not None and mask.ndim == 4:
        mask, packing = _read_pairs(mask, shape, seen)
    real = real_tokens(rows, mask)

    if (cu_seq_lens := keywords.get("cu_seq_lens_q")) is not None:
        packing = cut_rows(real, starts=cu_seq_lens.to(real.device))
    elif (seq_idx := keywords.get("seq_idx")) is not None:
        packing = cut_rows(real, starts=seq_idx.expand(shape)[real].diff().nonzero()[:, 0] + 1)
    elif packing is None and position_ids is not None:
        if position_ids.ndim != 2 or position_ids.shape[0] not in (1, shape[0]) or position_ids.shape[1] != shape[1]:
            raise ValueError(f"position_ids must be [B, T] = {list(shape)} or [1, T], not {list(position_ids.shape)}")
        packing = packed_documents(position_ids, shape, real)
        if mask is not None or cache is not None:  # with neither, transformers too starts a document at a jump
            _refuse_jumps(position_ids.expand(shape), real)
        if cache is not None:
            cache.check_positions(position_ids.expand(shape), real)
    if packing is not None and seen is not None:
        raise ValueError("A row that goes on from a cache cannot hold several documents. Give each a row of its own.")
    return Documents(mask, packing)


def _refuse_jumps(positions: Tensor, real: Tensor) -> None:
    """Refuses positions that advance by more than the columns between two tokens."""
    row, column = real.nonzero().unbind(1)
    if ((positions[real].diff() > column.diff()) & (row.diff() == 0)).any():
        raise ValueError(
            "position_ids jump ahead within a document, and a state moves by one position for each token. "
            "Count up by one, and start again from 0 for a new document."
        )


def _read_pairs(mask: Tensor, shape: torch.Size, seen: Tensor | None) -> Documents:
    """Reads a mask `[B, 1, T, cached + T]` of the pairs that attend: True, or 0 among numbers that are added."""
    B, T = shape
    refusal = ValueError(
        f"A 4D attention_mask must be [{B}, 1, {T}, cached + {T}], and let each token see all of its document so far "
        "and nothing else, because a state holds just that. Pass a 2D mask, and position_ids for packed documents."
    )
    if mask.shape[0] not in (1, B) or mask.shape[2] != T or mask.shape[3] < T or (mask != mask[:, :1]).any():
        raise refusal
    if mask.is_floating_point() and not ((mask == 0) | (mask <= -1e4)).all():  # it weighs pairs
        raise refusal
    visible = (mask == 0 if mask.is_floating_point() else mask.bool())[:, 0].expand(B, T, -1)
    cached, new = visible[..., :-T], visible[..., -T:]
    real = new.diagonal(dim1=1, dim2=2)
    opens = real & (new.tril().sum(2) == 1)
    document = opens.cumsum(1)
    expected = ((document[:, :, None] == document[:, None, :]) & real[:, None, :]).tril()
    sees_the_cache = cached.sum(2) == (0 if seen is None else seen[:, None])
    if not ((new == expected).all(2) & sees_the_cache)[real].all():
        raise refusal
    return Documents(real, cut_rows(real, starts=opens[real].nonzero()[:, 0]))


def kept_columns(x: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """Selects from `[B, T, d]` the last so many columns (0 is all), those listed, or those marked."""
    if not isinstance(logits_to_keep, Tensor):
        return x[:, -logits_to_keep:]
    if logits_to_keep.ndim < 2:
        return x[:, logits_to_keep]
    if logits_to_keep.dtype == torch.bool:
        return x[logits_to_keep]
    return x.take_along_dim(logits_to_keep[..., None], dim=1)


def kept_layers(output_hidden_states: bool | int | Sequence[int], count: int) -> set[int]:
    """Returns which of `count` hidden states are wanted: all, none, or those with these indices."""
    if isinstance(output_hidden_states, bool):
        return set(range(count)) if output_hidden_states else set()
    indices = [output_hidden_states] if isinstance(output_hidden_states, int) else output_hidden_states
    return {index % count for index in indices if -count <= index < count}
