"""Defines the language model, with the interface of a transformers model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from ..kernels.dense.cross_entropy import IGNORE, linear_cross_entropy
from .arguments import find_documents, given_cache, kept_columns, kept_layers, only_pads, refuse_impossible
from .base import TnlPreTrainedModel
from .block import Block
from .component import OptimizerRole
from .configuration import TnlConfig
from .decoding.cache import TnlCache
from .decoding.generation import CACHE, TnlGenerationMixin
from .decoding.padding import ban_padding, lift_padding_ban
from .decoding.prefill import prefill_in_chunks
from .decoding.static_cache import TnlStaticCache
from .decoding.step import advance
from .feed_forward import Auxiliary
from .layers import linear, linear_flops, norm, start_with_std, widened
from .layout import Layout, as_rows, last_documents, lay_out, real_tokens
from .parameters import optimizer_roles
from .stack import has_fixed_state

PREFILL_CHUNK = 8192  # Chunked prefill takes this many positions of a prompt in one forward pass.


@dataclass
class BodyOutputWithAuxiliary(BaseModelOutputWithPast):
    """The body's output in training, if its feed-forward layers report anything."""

    aux_loss: Tensor | None = None  # the sum of the layers' auxiliary losses
    metrics: dict[str, Tensor] | None = None  # named as `name/layer`
    counts: dict[int, Tensor] | None = None  # by layer


@dataclass
class CausalLMOutputWithAuxiliary(CausalLMOutputWithPast):
    """The language model's output in training, with the body's `aux_loss`, `metrics` and `counts`."""

    aux_loss: Tensor | None = None
    metrics: dict[str, Tensor] | None = None
    counts: dict[int, Tensor] | None = None


# Both classes are in one file because `save_pretrained` copies only the loaded one's, and the config names both.
class TnlModel(TnlPreTrainedModel):
    """The embedding, the blocks and the last norm."""

    def __init__(self, config: TnlConfig) -> None:
        super().__init__(config)
        if config.vocab_size is None:
            raise ValueError("The config needs a vocab_size")
        architecture = config.architecture
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        start_with_std(self.embed_tokens, config.embedding_std)
        self.layers: Any = nn.ModuleList(Block(architecture, layer) for layer in range(config.num_hidden_layers))
        self.norm = norm(architecture)
        self.is_recurrent = has_fixed_state(architecture)
        names = architecture.layer_mixers
        self._first_layer_of_each_mixer = [names.index(name) for name in dict.fromkeys(names)]
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        past_key_values: TnlCache | None = None,
        cu_seqlens: Tensor | None = None,
        output_hidden_states: bool | int | Sequence[int] | None = False,
        layout: Layout | None = None,
        position_ids: Tensor | None = None,
        cache: TnlCache | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        is_padding: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Works as the body of any causal language model in transformers. `TnlForCausalLM` explains the rest.

        The tokens of `is_padding` `[B * T]` pass through the model, but do not count towards the experts' loads.
        """
        refuse_impossible(self.config, kwargs)
        cache = given_cache(past_key_values, cache)
        if cache is None and use_cache:
            cache = TnlCache()
        if inputs_embeds is not None and not inputs_embeds.is_floating_point() and position_ids is None:
            position_ids, inputs_embeds = inputs_embeds, None  # transformers' models take position_ids third.
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds")
        rows = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        shape = rows.shape

        real = packing = None
        whole_rows = layout is None and cu_seqlens is None
        if whole_rows:
            attention_mask, packing = find_documents(rows, attention_mask, position_ids, cache, kwargs)
        if cache is None and use_cache is None and whole_rows and packing is None and not self.training:
            cache = TnlCache() if self.config.use_cache else None
        if layout is None:
            offsets = None if cache is None else cache.offsets
            layout, real = lay_out(rows, attention_mask, cu_seqlens, offsets=offsets, packing=packing)
        layout = self.prepare(layout if is_padding is None else layout._replace(is_padding=is_padding))
        if self.value_embeddings():
            if input_ids is None:
                raise ValueError("This model has value embeddings, which need input_ids. It takes no inputs_embeds.")
            layout = layout._replace(input_ids=input_ids.flatten().clone() if real is None else input_ids[real])
        x = rows.flatten(0, 1) if real is None else rows[real]
        del rows  # Otherwise the embeddings would stay in memory beside their scaled copy.
        # Even a factor of 1 makes x a new tensor. If x were a view, the first block would need its own compilation.
        x = x * (self.config.hidden_size**0.5 if self.config.scale_embedding else 1.0)

        if output_hidden_states is None or output_hidden_states is False:
            output_hidden_states = self.config.output_hidden_states or False
        wanted = kept_layers(output_hidden_states, count=len(self.layers) + 1)
        hidden_states, states, reports = [], [], {}
        for layer, block in enumerate(self.layers):
            hidden_states.append(as_rows(x, shape, real) if layer in wanted else None)
            incoming = cache.states[layer] if cache is not None and cache.states else None
            x, state, auxiliary = block(x, layout, incoming, want_state=cache is not None)
            states.append(state)
            if auxiliary is not None and self.training:
                reports[layer] = auxiliary
        last = as_rows(self.norm(x), shape, real)
        if len(self.layers) not in wanted:
            hidden_states.append(None)
        else:
            hidden_states.append(as_rows(x, shape, real) if kwargs.get("tie_last_hidden_states") is False else last)

        if cache is not None:
            cache.advance(states, lengths=layout.cu_seqlens.diff(), columns=shape[1])
            if packing is not None:  # Each row continues from its last document.
                cache.reorder_cache(last_documents(packing, real_tokens(last, real)))
            if position_ids is not None and whole_rows:
                cache.note_positions(position_ids.expand(shape[:2]), real_tokens(last, real))
        fields = (last, cache, tuple(hidden_states) if wanted else None)
        output = BodyOutputWithAuxiliary(*fields, **_combined(reports)) if reports else BaseModelOutputWithPast(*fields)
        return self._as_asked(output, return_dict)

    def prepare(self, layout: Layout) -> Layout:
        """Adds to a layout what several layers share."""
        for layer in self._first_layer_of_each_mixer:
            layout = self.layers[layer].mixer.prepare(layout)
        return layout._replace(places=layout.token_places()) if self.config.short_conv else layout

    def value_embeddings(self) -> list[nn.Embedding]:
        """Returns the tables that `model.value_embeddings` adds to the softmax and sparse layers."""
        tables = (getattr(block.mixer, "value_embedding", None) for block in self.layers)
        return [table for table in tables if table is not None] if self.config.value_embeddings else []

    def prefill(
        self, input_ids: Tensor | None, mask: Tensor | None, embeds: Tensor | None, cache: TnlCache, chunk: int | None
    ) -> BaseModelOutputWithPast:
        """Prefills in chunks, so that memory does not grow with the prompt. Only the result's last column counts."""
        if chunk is None and self.is_recurrent:  # A KV cache that grows is faster to prefill in one pass.
            chunk = PREFILL_CHUNK
        prompt = input_ids if embeds is None else embeds
        is_one_prompt = (input_ids is None) != (embeds is None)
        if prompt is None or not is_one_prompt or chunk is None or prompt.shape[1] <= chunk:
            return self(input_ids, attention_mask=mask, inputs_embeds=embeds, cache=cache, return_dict=True)

        def forward_chunk(part: Tensor, real: Tensor | None) -> Tensor:
            named = {"input_ids" if embeds is None else "inputs_embeds": part}
            return self(**named, attention_mask=real, cache=cache, return_dict=True).last_hidden_state

        return BaseModelOutputWithPast(prefill_in_chunks(forward_chunk, prompt, mask, cache, chunk), cache)


class TnlForCausalLM(TnlPreTrainedModel, TnlGenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    fused_head_loss: Callable[..., Tensor] | None = None  # A run on the fused sublayers sets it.

    def __init__(self, config: TnlConfig) -> None:
        super().__init__(config)
        self.model = TnlModel(config)
        self.lm_head = linear(config.hidden_size, config.vocab_size)
        start_with_std(self.lm_head, config.embedding_std)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        targets: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        layout: Layout | None = None,
        past_key_values: TnlCache | None = None,
        cache: TnlCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | int | Sequence[int] | None = None,
        return_dict: bool | None = None,
        prefill_chunk: int | None = None,
        position_ids: Tensor | None = None,
        loss_of: Callable[[Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple:
        """Works as any causal language model in transformers, with five more arguments.

        Args:
            targets: `[B, T]`, the token after each input, or -100. Gives the loss alone and never holds all logits.
                Unlike the loss of `labels`, it does not include the auxiliary loss, which is `aux_loss` in the output.
            loss_of: with `targets`, maps the last hidden states `[B * T, d]` to a loss other than the cross-entropy.
            cu_seqlens: document boundaries over the `B * T` flattened tokens, with one at the start of each row.
            layout: replaces `cu_seqlens` when the input is a slice of longer sequences.
            prefill_chunk: with a cache and `logits_to_keep=1`, the most columns that pass through the layers at once.
        """
        refuse_impossible(self.config, kwargs)
        cache = given_cache(past_key_values, cache)
        if isinstance(cache, TnlStaticCache) and cache.slots is not None and input_ids is not None:
            next_logits = advance(self, input_ids[:, 0], cache.slots)[:, None]
            return self._as_asked(CausalLMOutputWithPast(None, next_logits, cache), return_dict)
        if cache is None and use_cache:
            cache = TnlCache()
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states or False

        plain_rows = cu_seqlens is None and layout is None and only_pads(attention_mask, position_ids, kwargs)
        only_last_column = isinstance(logits_to_keep, int) and logits_to_keep == 1 and targets is None
        if cache is not None and plain_rows and only_last_column and output_hidden_states is False:
            body = self.model.prefill(input_ids, attention_mask, inputs_embeds, cache, chunk=prefill_chunk)
        else:
            body = self.model(
                input_ids,
                attention_mask=attention_mask,
                position_ids=position_ids,
                inputs_embeds=inputs_embeds,
                cache=cache,
                use_cache=use_cache if targets is None else False,
                cu_seqlens=cu_seqlens,
                layout=layout,
                output_hidden_states=output_hidden_states,
                return_dict=True,
                **kwargs,
            )

        x = body.last_hidden_state
        logits = loss = None
        if targets is not None:
            loss = loss_of(x.flatten(0, 1)) if loss_of else self.head_loss(x.flatten(0, 1), targets.flatten())
        else:
            logits = self.lm_head(kept_columns(x, logits_to_keep))
            if labels is not None:
                loss = self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        hidden_states = None if output_hidden_states is False else body.hidden_states
        if not isinstance(body, BodyOutputWithAuxiliary):
            return self._as_asked(CausalLMOutputWithPast(loss, logits, body.get(CACHE), hidden_states), return_dict)
        if targets is None and labels is not None and loss is not None and body.aux_loss is not None:
            # transformers' Trainer sums the losses of a step's micro-batches, so each is weighted by its targets.
            in_step = kwargs.get("num_items_in_batch")
            loss = loss + body.aux_loss * (1 if in_step is None else (labels[..., 1:] != IGNORE).sum() / in_step)
        output = CausalLMOutputWithAuxiliary(
            loss,
            logits,
            body.get(CACHE),
            hidden_states,
            aux_loss=body.aux_loss,
            metrics=body.metrics,
            counts=body.counts,
        )
        return self._as_asked(output, return_dict)

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Embedding:
        """Resizes as transformers does, and lets `generate` give all new ids, also those that were padding."""
        vocab_size = self.config.vocab_size
        embedding = super().resize_token_embeddings(new_num_tokens, *args, **kwargs)
        if (first_padding := lift_padding_ban(self.generation_config, vocab_size)) is not None:
            tokens = new_num_tokens or first_padding
            ban_padding(self.generation_config, tokens=tokens, vocab_size=self.config.vocab_size)
        return embedding

    def head_loss(self, x: Tensor, targets: Tensor, z_loss: float = 0.0) -> Tensor:
        """Returns the mean cross-entropy of the head's logits for the hidden states `[N, d]`."""
        if self.fused_head_loss is not None and self.training:
            return self.fused_head_loss(x, self.lm_head.weight, targets, z_loss=z_loss)
        if x.is_cpu and not torch.compiler.is_compiling():  # On a GPU, this masking would synchronise with the CPU.
            counts = targets != IGNORE
            x, targets = x[counts], targets[counts]
        return linear_cross_entropy(x, self.lm_head.weight, targets, self.config.backend, z_loss)

    def optimizer_roles(self) -> dict[nn.Parameter, OptimizerRole]:
        return optimizer_roles(self, blocks=self.model.layers)

    def set_recompute(self, levels: str | list[str]) -> None:
        """Sets how much the backward pass computes again, for all blocks or for each. `Block` has the levels."""
        blocks = self.model.layers
        for block, level in zip(blocks, [levels] * len(blocks) if isinstance(levels, str) else levels, strict=True):
            block.recompute = level

    def compile_blocks(self, backend: Any = "inductor") -> None:
        for block in self.model.layers:
            block.compile_whole(backend)

    def kernel_names(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        return sorted({name for block in self.model.layers for name in block.kernel_names(device, dtype)})

    def routed_parameters(self) -> int:
        """Returns the number of parameters in routed experts, which `parallel.experts` shares between ranks."""
        return sum(block.mlp.routed_parameters() for block in self.model.layers)

    def active_parameters(self) -> int:
        """Returns the number of parameters, without value embeddings and the experts that a token does not choose."""
        tables = sum(table.num_embeddings * table.embedding_dim for table in self.model.value_embeddings())
        return self.num_parameters() - tables - sum(block.mlp.inactive_parameters() for block in self.model.layers)

    def flops_per_token(self, context: float) -> float:
        """Returns the FLOPs of both passes without recomputation, for a token with `context` tokens before it."""
        forward = linear_flops(self.lm_head) + sum(
            linear_flops(block.mixer) + block.mixer.flops_per_token(context) + block.mlp.flops_per_token()
            for block in self.model.layers
        )
        return 3 * forward  # the backward pass has twice as many


def _combined(reports: dict[int, Auxiliary]) -> dict[str, Any]:
    """Adds up the layers' auxiliary losses, and names their metrics by layer."""
    losses = [widened(report.loss) for report in reports.values() if report.loss is not None]
    metrics = {
        f"{name}/{layer}": value.detach()
        for layer, report in reports.items()
        for name, value in (report.metrics or {}).items()
    }
    if any(value.ndim for value in (*losses, *metrics.values())):
        raise ValueError("A feed-forward layer's auxiliary loss and metrics must be scalars. Take their mean.")
    counts = {layer: report.counts for layer, report in reports.items() if report.counts is not None}
    return {"aux_loss": torch.stack(losses).sum() if losses else None, "metrics": metrics, "counts": counts or None}
