"""Loads a model for inference, and guards evaluation and generation against unknown tokens and non-finite logits."""

from typing import Any

import torch
from torch import Tensor

from ..common.errors import RunError
from ..common.paths import path_or_name
from ..kernels.sublayers.context import Context
from ..model.modeling import TnlForCausalLM
from ..model.parts.fused import fuse_blocks, gains_from_fusing
from ..training.huggingface.pretrained import Pretrained, load_pretrained


def load_fused(name: str, step: int | None, dtype: str, device: str) -> Pretrained:
    """Loads a model, which runs on the fused sublayers if it is one of tnl's and gains from them."""
    loaded = load_pretrained(path_or_name(name, "model"), step, dtype, device)
    model = loaded.model
    if isinstance(model, TnlForCausalLM) and gains_from_fusing(model.config.architecture, model.device, model.dtype):
        fuse_blocks(model, Context("triton"))
    return loaded


def load_checked(name: str, step: int | None, dtype: str, device: str) -> Pretrained:
    """Loads a model that refuses a token that it has no embedding for, and logits that are not finite.

    A special token without an embedding is refused only when it occurs, because published models have such tokens.
    """
    loaded = load_fused(name, step, dtype, device)
    tokenizer = loaded.tokenizer
    embedding = loaded.model.get_input_embeddings()

    def check_input(_module: Any, inputs: tuple[Tensor, ...]) -> None:
        if not (inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()):  # the decoder checks its own
            check_token(loaded, name, int(inputs[0].max()))

    def check_output(_module: Any, _inputs: Any, output: Any) -> None:
        if output.logits is not None and not output.logits.amax(-1).isfinite().all():  # a single logit may be -inf
            raise RunError(f"The logits of {name} are not finite. Try dtype=fp32, or an earlier checkpoint.")

    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    tokens = set(tokenizer.get_vocab().values())
    check_token(loaded, name, max(tokens - special))
    if max(tokens) >= len(embedding.weight):  # The check makes the CPU wait for the GPU in each pass.
        embedding.register_forward_pre_hook(check_input)
    loaded.model.register_forward_hook(check_output)
    return loaded


def check_token(loaded: Pretrained, name: str, token: int) -> None:
    """Refuses one of the tokenizer's ids if the model of that name has no embedding for it."""
    size = len(loaded.model.get_input_embeddings().weight)
    if token >= size:
        raise RunError(
            f"The tokenizer of {name} does not fit its model: {loaded.tokenizer.convert_ids_to_tokens(token)!r} "
            f"has the id {token:,}, and the model has {size:,} embeddings. "
            "Restore the tokenizer that it trained with, or resize the embeddings."
        )
