"""The language model, as transformers expects it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from ..kernels.cross_entropy import linear_cross_entropy
from .block import Block
from .cache import TnlCache
from .configuration import TnlConfig
from .layers import Constant, linear, norm
from .layout import Layout


class TnlPreTrainedModel(PreTrainedModel):
    config_class = TnlConfig
    base_model_prefix = "model"
    _no_split_modules = ["Block"]
    _is_stateful = True  # a state cannot be rolled back, as assisted decoding would need

    def _init_weights(self, module: nn.Module) -> None:
        """transformers' `init` functions leave loaded weights alone."""
        if isinstance(module, nn.Linear | nn.Embedding):
            init.normal_(module.weight, std=self.config.initializer_range)
        elif isinstance(module, Constant):
            module.reset_parameters()
        else:
            for parameter in module.parameters(recurse=False):
                init.constant_(parameter, 1.0 if isinstance(module, nn.RMSNorm) else 0.0)


class TnlModel(TnlPreTrainedModel):
    """The embedding, the blocks and the last norm."""

    def __init__(self, config: TnlConfig) -> None:
        super().__init__(config)
        if config.vocab_size is None:
            raise ValueError("The config needs a vocab_size")
        architecture = config.architecture
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(architecture, layer) for layer in range(config.num_hidden_layers))
        self.norm = norm(architecture)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        past_key_values: TnlCache | None = None,
        cu_seqlens: Tensor | None = None,
        output_hidden_states: bool = False,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        (B, T, d), cache = x.shape, past_key_values
        layout, real = _layout(x, attention_mask, cu_seqlens, None if cache is None else cache.offsets)

        def as_rows(x: Tensor) -> Tensor:
            return x.view(B, T, d) if real is None else x.new_zeros(B, T, d).index_put((real,), x)

        x = x.flatten(0, 1) if real is None else x[real]
        x = x * d**0.5 if self.config.scale_embedding else x
        states, hidden = [], []
        for layer, block in enumerate(self.layers):
            if output_hidden_states:
                hidden.append(as_rows(x))
            x, state = block(x, layout, cache.states[layer] if cache and cache.states else None, cache is not None)
            states.append(state)
        if cache is not None:
            cache.advance(states, layout.cu_seqlens.diff(), T)
        x = as_rows(self.norm(x))
        return BaseModelOutputWithPast(x, cache, (*hidden, x) if output_hidden_states else None)


def _layout(x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, offsets: Tensor | None) -> tuple[Layout, Tensor | None]:
    """Also returns which tokens are real, if some are padding. Padding is left out, so it cannot reach a state."""
    B, T = x.shape[:2]
    documents = B if cu_seqlens is None else len(cu_seqlens) - 1
    if offsets is not None and len(offsets) != documents:
        raise ValueError(f"The cache holds {len(offsets)} sequences, but the input has {documents}")
    if mask is not None and (mask.ndim != 2 or mask.shape[0] != B or mask.shape[1] < T):
        raise ValueError(f"attention_mask must be [B, T] = [{B}, {T}], after any cached columns, not {list(mask.shape)}")
    real = None if mask is None or mask[:, -T:].all() else mask[:, -T:].bool()
    if real is not None:
        if cu_seqlens is not None:
            raise ValueError("Packed documents take no padding: pass cu_seqlens or attention_mask, not both")
        cu_seqlens = F.pad(real.sum(1).cumsum(0), (1, 0))
        return Layout.of_documents(cu_seqlens, int(cu_seqlens[-1]), T, offsets), real
    if cu_seqlens is not None:
        return Layout.of_documents(cu_seqlens, B * T, T, offsets), None
    return Layout.of_rows(B, T, offsets, x.device), None


class TnlForCausalLM(TnlPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: TnlConfig) -> None:
        super().__init__(config)
        self.model = TnlModel(config)
        self.lm_head = linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        targets: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        past_key_values: TnlCache | None = None,
        cache: TnlCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple:
        """As any causal language model of transformers, with two more arguments.

        Args:
            targets: `[B, T]`, the token after each input, or -100. Gives the loss alone and never holds all logits.
            cu_seqlens: document boundaries over the `B * T` flattened tokens, with one at the start of each row.
        """
        cache = past_key_values if cache is None else cache  # transformers has used both names
        if cache is None and use_cache:
            cache = TnlCache()
        body = self.model(input_ids, attention_mask, inputs_embeds, cache, cu_seqlens, bool(output_hidden_states))
        x, logits, loss = body.last_hidden_state, None, None
        if targets is not None:
            loss = linear_cross_entropy(x.flatten(0, 1), self.lm_head.weight, targets.flatten(), self.config.backend)
        else:
            logits = self.lm_head(x[:, -logits_to_keep:])
            if labels is not None:
                loss = self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        output = CausalLMOutputWithPast(loss, logits, cache, body.hidden_states)
        return output.to_tuple() if return_dict is False else output

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def set_recompute(self, level: str) -> None:
        """See `Block` for the levels."""
        for block in self.model.layers:
            block.recompute = level

    def compile_blocks(self) -> None:
        """Blocks of one kind share one compilation, which serves any number of tokens."""
        for block in self.model.layers:
            block.forward = torch.compile(block.forward, dynamic=True, fullgraph=True)

    def flops_per_token(self, context: float) -> float:
        """Of a training step without recomputation, when a token has `context` tokens before it on average."""
        weights = sum(m.in_features * m.out_features for m in self.modules() if isinstance(m, nn.Linear))
        return 3 * (2 * weights + sum(block.mixer.flops_per_token(context) for block in self.model.layers))
