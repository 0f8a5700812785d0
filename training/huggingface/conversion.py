"""Builds a transformers model from a checkpoint, and converts it to the class and the settings of an export."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import save_torch_state_dict
from transformers import GenerationConfig

from ...artifacts.checkpoint.folder import Manifest, read_manifest
from ...artifacts.checkpoint.reading import read_mean_weights
from ...artifacts.export.user_code import check_user_code, refuse_named_code
from ...artifacts.run_files import LAYER_CODE
from ...common.errors import RunError
from ...model.architecture import KERNEL_OPTIONS, Architecture
from ...model.configuration import TnlConfig
from ...model.convert.foreign import idle_prefix
from ...model.convert.links import HEAD, their_weights
from ...model.convert.llama import is_llama, llama_config, to_llama_weights
from ...model.convert.native import of_architecture
from ...model.decoding.padding import ban_padding
from ...model.modeling import TnlForCausalLM
from .lineage import Lineage
from .tokenizer import count_ids, reserve_padding

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
DOCUMENT_START = "tnl_document_start_id"  # A config has this key if documents do not start with `bos_token_id`.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class EngineModel:
    """The files of a model in a serving engine's layout. It saves them as a transformers model would."""

    config: Any
    weights: dict[str, torch.Tensor]
    generation_config: Any = None

    def save_pretrained(self, folder: Path, max_shard_size: str) -> None:
        self.config.save_pretrained(folder)
        self.generation_config.save_pretrained(folder)
        save_torch_state_dict(self.weights, folder, max_shard_size=max_shard_size)


def weights_dtype(precision: str) -> str:
    """Returns the dtype of a run's weights. An FP8 run keeps them in bf16."""
    return "bf16" if precision == "fp8" else precision


def run_architecture(manifest: Manifest) -> Architecture:
    """Returns a checkpoint's architecture with the default kernel options, which work on any device."""
    defaults = {name: getattr(Architecture(), name) for name in KERNEL_OPTIONS}
    try:
        return replace(Architecture(**manifest.config["model"]), **defaults)
    except TypeError as error:
        raise RunError(f"The checkpoint has a model option that this tnl lacks ({error}). Upgrade tnl.") from None


def checkpoint_architecture(folder: Path) -> Architecture:
    """Returns the architecture of a checkpoint, after checking the code of any layers that its user defined."""
    manifest, run = read_manifest(folder), folder.parents[1]
    refuse_named_code(manifest.config["model"], run)
    check_user_code(manifest.config["model"], run / LAYER_CODE)
    return run_architecture(manifest)


def checkpoint_model(folder: Path, dtype: torch.dtype) -> TnlForCausalLM:
    """Builds the model of a checkpoint, after checking the code of any layers that its user defined."""
    return tnl_model(checkpoint_architecture(folder), read_mean_weights([folder]), dtype)


def tnl_model(architecture: Architecture, weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> TnlForCausalLM:
    return model_with_weights(TnlForCausalLM, TnlConfig(**asdict(architecture)), weights, dtype)


def as_exported(model: TnlForCausalLM, tokenizer: Any, max_length: int, native: bool = False) -> Any:
    """Converts a model to the class that it is exported as, and sets its special tokens and context length.

    A LLaMA always becomes transformers' `LlamaForCausalLM`. With `native`, others become one of its classes too.
    """
    architecture = model.config.architecture
    if is_llama(architecture) or (native and of_architecture(architecture) is None):
        config, weights = llama_config(architecture), to_llama_weights(model.state_dict(), architecture)
        model = model_with_weights(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, weights, model.dtype)
    elif native and (foreign := of_architecture(architecture)):
        model = as_foreign(model)
        foreign.add_unused_parts(model)
    ids = {name: getattr(tokenizer, name) for name in SPECIAL_IDS}
    model.config.update(ids | {"max_position_embeddings": max_length})
    model.generation_config = GenerationConfig(**ids)
    ban_padding(model.generation_config, tokens=count_ids(tokenizer), vocab_size=model.config.vocab_size)
    return model


def as_foreign(model: TnlForCausalLM) -> Any:
    """Converts a model of a `native_architecture` to the class of another library, such as Qwen3.5."""
    architecture = model.config.architecture
    foreign = of_architecture(architecture)
    assert foreign is not None
    config = foreign.config(architecture)
    weights = their_weights(foreign.links(architecture), model.state_dict())
    if foreign.is_saved_by_tnl or not foreign.is_in_transformers:
        config.dtype = model.dtype
        weights[HEAD] = weights[HEAD].clone()  # vLLM reads a head from the files even if it is tied.
        return EngineModel(config, foreign.stored_weights(architecture, weights))
    their_class = getattr(transformers, foreign.class_name)
    with torch.device("meta"):
        shapes = their_class(config).state_dict()
    idle = idle_prefix(architecture)
    weights |= {name: torch.zeros(x.shape, dtype=model.dtype) for name, x in shapes.items() if name.startswith(idle)}
    theirs = model_with_weights(their_class, config, weights, model.dtype)
    for name, parameter in theirs.named_parameters():
        parameter.data = weights[name]  # A few must keep a wider dtype than the model's.
    return theirs


def match_training(model: Any, tokenizer: Any, lineage: Lineage) -> None:
    """Sets an exported model's stop and start tokens to those of training, and fits the tokenizer to the model."""
    if set(lineage.stop_ids) - {tokenizer.eos_token_id}:
        model.generation_config.eos_token_id = list(dict.fromkeys([*lineage.stop_ids, tokenizer.eos_token_id]))
    if tokenizer.bos_token_id != tokenizer.eos_token_id:
        model.config.update({DOCUMENT_START: tokenizer.eos_token_id})
    tokenizer.model_max_length = max(tokenizer.model_max_length, model.config.max_position_embeddings)
    if not isinstance(model, TnlForCausalLM):  # Other classes would suppress a new token that took a padding id.
        reserve_padding(tokenizer, model.config.vocab_size)


def model_with_weights(model_class: Any, config: Any, weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> Any:
    weights = {name: weights[name] for name in weights if not (name == HEAD and config.tie_word_embeddings)}
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True
    )
    if faulty := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise RunError(f"The checkpoint's weights do not fit its model, as at {faulty[0]}. Use the tnl that wrote it.")
    return model.eval()
