"""Adapts transformers' `generate` to a recurrent state."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..stack import has_slots
from .static_cache import TnlStaticCache

CACHE_NAMES = ("cache", "past_key_values")
CACHE = next(name for name in CACHE_NAMES if name in CausalLMOutputWithPast.__dataclass_fields__)  # in this release


class TnlGenerationMixin(GenerationMixin):
    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Returns no position ids. The cache counts positions, and transformers' would restart after right padding."""

    def _prepare_cache_for_generation(
        self, config: GenerationConfig, inputs: dict[str, Any], mode: Any, batch_size: int, max_cache_length: int
    ) -> Any:
        """Takes a cache under either name, gives each beam or sample its copy, and leaves chunking to the model."""
        if mode == "assisted_generation" or config.is_assistant:
            raise ValueError(
                "Assisted decoding takes tokens back, which a recurrent state cannot. Generate without it."
            )
        for cache in [inputs.pop(name, None) for name in CACHE_NAMES]:
            if cache is None:
                continue
            if config.use_cache is False:
                raise ValueError("Going on from a cache needs use_cache=True")
            inputs[CACHE] = cache
            if getattr(cache, "offsets", None) is not None and len(cache.offsets) == batch_size:
                cache.batch_repeat_interleave(max(config.num_beams or 1, config.num_return_sequences or 1))
        if config.prefill_chunk_size is not None:
            inputs["prefill_chunk"], config.prefill_chunk_size = config.prefill_chunk_size, None
        if config.cache_implementation == "static" and CACHE not in inputs and self._can_stay_in_slots(config, mode):
            inputs[CACHE] = TnlStaticCache(capacity=max(max_cache_length + 1, config.max_cache_len or 0))
            return None
        return super()._prepare_cache_for_generation(config, inputs, mode, batch_size, max_cache_length)

    def _can_stay_in_slots(self, config: GenerationConfig, mode: Any) -> bool:
        """Tells whether a static cache works. It cannot be reordered for beam search, or continued after the call."""
        is_one_way = mode in ("greedy_search", "sample") and not config.return_dict_in_generate
        return is_one_way and config.use_cache is not False and has_slots(self.config.architecture)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        if next_sequence_length is not None and next_sequence_length < 1:  # transformers would prefill twice.
            raise ValueError("The cache has seen the whole prompt. Pass the text so far and at least one more token.")
        cache = kwargs.get(CACHE)
        if isinstance(cache, TnlStaticCache) and cache.offsets is not None:  # The prompt has been prefilled.
            if cache.slots is None:
                cache.settle(self)
            return {"input_ids": input_ids[:, -1:].clone(memory_format=torch.contiguous_format), CACHE: cache}
        return super().prepare_inputs_for_generation(
            input_ids, next_sequence_length=next_sequence_length, inputs_embeds=inputs_embeds, **kwargs
        )
