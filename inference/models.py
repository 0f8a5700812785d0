"""Decides whether tnl's decoder can run a model, and converts a transformers LLaMA, Mistral or Qwen for it."""

from dataclasses import asdict
from typing import Any

import torch

from ..common.errors import RunError
from ..model.configuration import TnlConfig
from ..model.convert.llama import GAINS, LLAMA_KINDS, from_llama_weights, llama_architecture
from ..model.layers import Constant
from ..model.modeling import TnlForCausalLM
from ..model.stack import check_device, mixers_of


class NoDecoder(RunError):
    """tnl's decoder cannot run this model. The message is a clause that says why."""


def is_recurrent(model: Any) -> bool:
    """Returns whether a model of any class has a state of fixed size."""
    return getattr(model.base_model, "is_recurrent", False)


def decodable(model: Any, tokenizer: Any) -> TnlForCausalLM:
    """Returns the model itself or, for a transformers LLaMA, Mistral or Qwen, a copy in tnl's class."""
    if not tokenizer.is_fast:
        raise NoDecoder("its tokenizer has no tokenizer.json")
    if model.config.model_type in LLAMA_KINDS:
        model = _from_llama(model)
    if not isinstance(model, TnlForCausalLM):
        raise NoDecoder(
            f"it is a {type(model).__name__}, and neither a TnlForCausalLM nor a LLaMA, Mistral, Qwen2 or Qwen3"
        )
    architecture = model.config.architecture
    for name, mixer in mixers_of(architecture).items():
        if not mixer.has_slots(architecture):
            raise NoDecoder(f"its mixer {name} defines neither empty_state nor empty_slots")
    return model


def _from_llama(theirs: Any) -> TnlForCausalLM:
    try:
        architecture = llama_architecture(theirs.config)
        check_device(architecture, theirs.device, theirs.dtype)
    except ValueError as error:
        raise NoDecoder(str(error).rstrip(".")) from None
    with torch.device("meta"):
        ours = TnlForCausalLM(TnlConfig(**asdict(architecture)))
    ours.to(theirs.dtype).to_empty(device=theirs.device)
    ours.tie_weights()
    for name, weight in ours.named_parameters():
        if name.endswith(GAINS):
            weight.data = weight.data.float()
    ours.load_state_dict(from_llama_weights(theirs.state_dict(), architecture))
    for module in ours.modules():
        if isinstance(module, Constant):
            module.reset_parameters()
    ours.config.max_position_embeddings = theirs.config.max_position_embeddings
    ours.generation_config = theirs.generation_config
    return ours.eval()
