"""Implements the hooks that transformers calls while it builds, loads and configures both our models."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from .block import Block
from .component import Component
from .configuration import TnlConfig
from .parameters import initialise

# transformers' own ways to compute one and the same attention, and the hub's builds of FlashAttention.
ATTENTION_IMPLEMENTATIONS = re.compile(r"eager|sdpa|flex_attention|flash_attention_\d+|[^/|]+/.*flash.attn.*")


class TnlPreTrainedModel(PreTrainedModel):
    config_class = TnlConfig
    base_model_prefix = "model"
    _no_split_modules = ["Block"]
    _keep_in_fp32_modules_strict = ["balancing_bias"]
    _is_stateful = True  # a state cannot be rolled back, as assisted decoding would need
    supports_gradient_checkpointing = True

    def _resize_token_embeddings(self, new_num_tokens: Any, *args: Any, **kwargs: Any) -> Any:
        """Resizes the value embeddings too, which transformers' helper does in place."""
        body: Any = self.base_model
        for table in body.value_embeddings():
            self._get_resized_embeddings(table, new_num_tokens, *args, **kwargs)
        return super()._resize_token_embeddings(new_num_tokens, *args, **kwargs)

    def _as_asked(self, output: ModelOutput, return_dict: bool | None) -> Any:
        """Returns the output itself or, if the call or else the config says so, as a tuple."""
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def _init_weights(self, module: nn.Module) -> None:
        initialise(module, std=self.config.initializer_range)

    def _initialize_weights(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Initialises a component even if only its children have parameters, which transformers would skip."""
        if isinstance(module, Component):
            super()._initialize_weights(module)
        else:
            super()._initialize_weights(module, *args, **kwargs)

    def _set_gradient_checkpointing(self, enable: bool = True, *args: Any, **kwargs: Any) -> None:
        self.gradient_checkpointing = enable
        for module in self.modules():
            if isinstance(module, Block):
                module.recompute = "full" if enable else "none"

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        """Accepts and ignores any attention implementation that gives the same result: mixers have their kernels."""
        name = attn_implementation or "eager"
        if not ATTENTION_IMPLEMENTATIONS.fullmatch(name):
            raise ValueError(
                f"attn_implementation={name!r} cannot replace this model's token mixers. "
                "Leave it out, or name eager, sdpa, flex_attention or flash_attention_2, which all run the same."
            )
        return name
