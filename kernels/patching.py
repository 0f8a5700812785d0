"""Makes transformers' own models of Gated DeltaNet and KDA layers run on our kernels.

Those models call functions of their modelling file by name, so the patch replaces the names in that file.
"""

import functools
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backend import BACKEND_NAMES, resolve_backend
from .checks import document_bounds
from .dense.gated_norm import gated_norm
from .fla import chunk_gated_delta_rule, chunk_kda, fused_recurrent_gated_delta_rule, fused_recurrent_kda
from .fla.calls import Results
from .short_conv.reference import Conv
from .short_conv.silu_conv import silu_conv
from .short_conv.silu_conv_parts import REACH

log = logging.getLogger(__name__)

# These are the folders of `transformers.models` whose calls the tests check.
MODEL_TYPES = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "kimi_linear", "bailing_hybrid")
# This maps transformers' names of the recurrences to ours.
RECURRENCES: dict[str, Callable[..., Results]] = {
    "torch_chunk_gated_delta_rule": chunk_gated_delta_rule,
    "torch_recurrent_gated_delta_rule": fused_recurrent_gated_delta_rule,
    "chunk_kimi_delta_attention": chunk_kda,
    "recurrent_kimi_delta_attention": fused_recurrent_kda,
}
RECURRENCE_OPTIONS = ("g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel")

_originals: dict[tuple[Any, str], Any] = {}  # This has what the patch replaced, by its owner and its name.


def use_tnl_kernels(model: nn.Module) -> None:
    """Runs the recurrences, short convolutions and gated norms of a transformers model on tnl's kernels.

    The model is a Qwen3.5, a Qwen3-Next, a Kimi Linear or a Ling 3.0, or contains one, as a PEFT model does. No weight
    or module changes. The patch holds for all models of that kind in this process, until `restore_kernels`.
    """
    for (owner, name), ours in _replacements(model).items():
        _originals.setdefault((owner, name), getattr(owner, name))
        setattr(owner, name, ours)
    weight = next(model.parameters())
    backend = BACKEND_NAMES[resolve_backend("auto", weight.device, weight.dtype)]
    log.info("%s uses tnl's kernels, which run in %s on %s.", type(model).__name__, backend, weight.device)


def restore_kernels(model: nn.Module) -> None:
    """Undoes `use_tnl_kernels`, however often that was called. It does nothing to a model that is not patched."""
    for owner, name in _replacements(model).keys() & _originals.keys():
        setattr(owner, name, _originals.pop((owner, name)))


def _replacements(model: nn.Module) -> dict[tuple[Any, str], Any]:
    """Returns our function for each name that the patch replaces, by the owner of that name and the name."""
    found: dict[tuple[Any, str], Any] = {}
    for layer in model.modules():
        if (file := _modelling_file(layer)) is not None and hasattr(layer, "conv1d"):
            found |= {(file, name): _as_theirs(op) for name, op in RECURRENCES.items() if hasattr(file, name)}
            found[file, "causal_conv1d_fn"] = _convolve
        elif file is not None and type(layer).__name__.endswith("RMSNormGated"):
            found[type(layer), "forward"] = _norm_and_gate
        elif file is not None and hasattr(layer, "embed_tokens") and hasattr(layer, "layers"):
            body = type(layer)
            found[body, "forward"] = _masking_documents(_originals.get((body, "forward"), body.forward))
    if not any(name in RECURRENCES for _, name in found):
        raise ValueError(
            f"{type(model).__name__} has no layer that tnl's kernels can run. They take transformers' own classes for "
            f"{', '.join(MODEL_TYPES)}, loaded without trust_remote_code."
        )
    return found


def _modelling_file(layer: nn.Module) -> ModuleType | None:
    """Returns the file of transformers that defines a layer's forward pass, if it belongs to a model that we know."""
    files = {f"transformers.models.{name}.modeling_{name}" for name in MODEL_TYPES}
    return next((sys.modules[cls.__module__] for cls in type(layer).__mro__ if cls.__module__ in files), None)


def _as_theirs(op: Callable[..., Results]) -> Callable[..., Results]:
    """Adapts a recurrence to transformers' call, which also passes on every keyword that the whole model was given."""

    def recur(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Results:
        options = {name: keywords[name] for name in RECURRENCE_OPTIONS}
        return op(q, k, v, **options, cu_seqlens=_packed_bounds(keywords))

    return recur


def _masking_documents(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the forward pass of a model's body, so that its softmax layers keep packed documents apart too.

    transformers masks them only in a call with `position_ids`, no padding mask and no cache, and by default makes a
    cache. FlashAttention needs neither the positions nor a mask, since it reads the bounds itself.
    """

    @functools.wraps(forward)
    def masked(body: Any, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(("input_ids", "attention_mask", "position_ids", "cache"), arguments)) | keywords
        bounds, rows = given.get("cu_seq_lens_q"), given.get("inputs_embeds")
        rows = given.get("input_ids") if rows is None else rows
        if bounds is None or rows is None or len(bounds) - 1 <= len(rows):
            return forward(body, *arguments, **keywords)
        if given.get("use_cache") or given.get("cache") is not None or given.get("past_key_values") is not None:
            raise ValueError("A cache cannot keep packed documents apart. Pass use_cache=False, and no cache.")
        has_padding_mask = getattr(given.get("attention_mask"), "ndim", None) == 2
        if "flash" not in body.config._attn_implementation and (given.get("position_ids") is None or has_padding_mask):
            raise ValueError(
                "The softmax layers keep packed documents apart only with position_ids and without attention_mask. "
                "Use DataCollatorWithFlattening(return_flash_attn_kwargs=True)."
            )
        return forward(body, *arguments, **keywords | {"use_cache": False})

    return masked


def _packed_bounds(keywords: dict[str, Any]) -> Tensor | None:
    """Returns the bounds of packed documents. Qwen's layers rename them for the recurrence, and Kimi's do not."""
    for name in ("cu_seqlens", "cu_seq_lens_q"):
        if keywords.get(name) is not None:
            return keywords[name]
    if keywords.get("seq_idx") is not None:
        raise ValueError(
            "tnl's kernels keep packed documents apart by cu_seq_lens_q, and this call has only seq_idx. "
            "Use DataCollatorWithFlattening(return_flash_attn_kwargs=True)."
        )
    return None


def _convolve(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **keywords: Any
) -> Tensor:
    """Computes `causal_conv1d_fn` for `[B, channels, T]` and the filter `[channels, taps]`, within each document."""
    if activation not in ("silu", "swish") or weight.shape[1] > REACH + 1:
        raise ValueError(
            f"tnl's convolution has SiLU and at most {REACH + 1} taps, and this model's has {activation} and "
            f"{weight.shape[1]}. Call restore_kernels(model)."
        )
    x = hidden_states.mT
    B, T, width = x.shape
    bounds = document_bounds(x, _packed_bounds(keywords))
    bounds = F.pad(bounds[1:] + (B * T - bounds[-1]), (1, 0))  # A cache may have put tokens before the first document.
    tokens = torch.arange(B * T, dtype=torch.int32, device=x.device)
    documents = torch.searchsorted(bounds[1:], tokens, right=True, out_int32=True)
    taps = F.pad(weight.flip(1), (0, REACH + 1 - weight.shape[1])).T.contiguous()
    conv = Conv(taps, None, bounds, documents, places=tokens - bounds[documents])
    [y] = silu_conv(x.reshape(B * T, width), conv, bias, [width])
    return y.view(B, T, width).mT


def _norm_and_gate(norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    """Computes the forward pass of a gated norm, whose gate is SiLU in Qwen and a sigmoid in KDA."""
    o, gate = (x.reshape(-1, x.shape[-1]) for x in (hidden_states, gate))
    y = gated_norm(o, gate, norm.weight, norm.variance_epsilon, sigmoid=norm.activation == "sigmoid")
    return y.view(hidden_states.shape)
