"""Loads a model and its tokenizer for inference, from a run, an export, a released TransNormerLLM or the hub."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging as transformers_logging

from ...artifacts.checkpoint.folder import read_manifest
from ...artifacts.checkpoint.reading import find_checkpoint
from ...artifacts.export.record import COPY_AGAIN, RECORD, check_settings_files, read_record
from ...artifacts.export.weights import EMBEDDING, FolderWeights, read_config, verify_folder
from ...artifacts.run_files import TOKENIZER, is_run_folder
from ...common.errors import ConfigError, RunError, one_line
from ...common.paths import user_path
from ...data.released_tokenizer import is_transnormer_folder
from ...data.tokenizer import load_tokenizer
from ...model.configuration import TnlConfig
from ...model.convert.native import of_config
from ...model.convert.transnormer import LRPE_OFFSET, MODEL_TYPE
from ...model.modeling import TnlForCausalLM
from ...model.stack import check_device
from .conversion import (
    DOCUMENT_START,
    DTYPES,
    SPECIAL_IDS,
    as_exported,
    checkpoint_model,
    match_training,
    model_with_weights,
    weights_dtype,
)
from .lineage import trained_tokenizer
from .tokenizer import OUR_TYPES, allow_added_tokens, check_fit, folder_tokenizer

DEFAULT_CONTEXT = 2048  # lm-evaluation-harness assumes this length for a model that names none.


class Pretrained(NamedTuple):
    model: Any
    tokenizer: Any
    tokenizer_name: str  # `Encoder` loads the same tokenizer from this name.
    step: int | None  # This is the training step of the weights, if it is known.


def load_pretrained(source: str, step: int | None = None, dtype: str = "auto", device: str = "auto") -> Pretrained:
    """Loads a model in eval mode, with its tokenizer. It verifies the files, and runs no code that came with them.

    Args:
        source: a run folder, a model folder such as an export, or a model's name on the hub.
        step: the checkpoint of a run. By default it is the latest.
        dtype: fp32, bf16 or fp16. `auto` is the stored dtype, or a run's precision.
        device: a PyTorch device. `auto` is a GPU if there is one.
    """
    if dtype != "auto" and dtype not in DTYPES:
        raise ConfigError(f"dtype must be one of auto, {', '.join(DTYPES)}, not {dtype!r}.")
    target = find_device(device)
    path = user_path(source, "model")
    transformers_logging.disable_progress_bar()
    if is_run_folder(path):
        loaded = _load_run(path, step, DTYPES.get(dtype))
    elif step is not None:
        raise ConfigError(f"step={step} chooses among a run's checkpoints, and {source} is no run folder. Remove it.")
    elif is_transnormer_folder(path):
        loaded = _load_transnormer(path, DTYPES.get(dtype))
    else:
        loaded = _load_saved_model(source, path, DTYPES.get(dtype))
    return loaded._replace(model=place_model(loaded.model, target))


def _load_run(run: Path, step: int | None, dtype: torch.dtype | None) -> Pretrained:
    """Loads a checkpoint as the model that its export would be."""
    folder = find_checkpoint(run, step)
    manifest = read_manifest(folder)
    tokenizer, lineage = trained_tokenizer(run, manifest)
    dtype = dtype or DTYPES[weights_dtype(manifest.config["train"]["precision"])]
    model = as_exported(checkpoint_model(folder, dtype), tokenizer, lineage.context)
    match_training(model, tokenizer, lineage)
    return Pretrained(model, tokenizer, str(run / TOKENIZER), manifest.step)


def _load_transnormer(folder: Path, dtype: torch.dtype | None) -> Pretrained:
    """Loads a released TransNormerLLM into tnl's class."""
    tokenizer = folder_tokenizer(folder)
    model, weights = _convert_to_tnl(folder, dtype)
    for name, parameter in model.named_parameters():
        if name.endswith(LRPE_OFFSET):  # These stay in fp32, since rounding them would change the rotation angles.
            parameter.data = weights[name]
    check_fit(tokenizer, model, str(folder), vocabulary=None)
    max_length = read_config(folder).get("max_position_embeddings", DEFAULT_CONTEXT)
    return Pretrained(as_exported(model, tokenizer, max_length), tokenizer, str(folder.absolute()), step=None)


def _load_saved_model(source: str, path: Path, dtype: torch.dtype | None) -> Pretrained:
    """Loads an export, or any other model in transformers' layout, from a folder or from the hub."""
    check_settings_files(path)
    record = read_record(path) or {}
    foreign = of_config(read_config(path)) if (path / "config.json").is_file() else None
    is_native_export = foreign and (record or not foreign.is_in_transformers)
    model = read_native_export(path, dtype) if is_native_export else read_model(source, dtype)
    tokenizer = folder_tokenizer(path) if path.is_dir() else load_tokenizer(source)
    check_fit(tokenizer, model, source, record.get("vocabulary"))
    # Checksums come last, because the other checks give more specific errors.
    if not path.is_dir():
        _verify_download(source, model)
    elif not is_native_export:  # Reading a native export has verified it already.
        verify_folder(path)
    allow_added_tokens(tokenizer, model)
    return Pretrained(model, tokenizer, str(path.absolute()) if path.is_dir() else source, record.get("step"))


def read_model(source: str, dtype: torch.dtype | None) -> Any:
    """Calls transformers' `from_pretrained`. A tnl model gets this package's class, and not its folder's code."""
    path = user_path(source, "model")
    if not (path / "config.json").is_file() and (path.exists() or source.startswith((".", "/", "~"))):
        raise RunError(f"{path} has neither config.json nor checkpoints. Name an export or a run folder.")
    name = str(path) if path.exists() else source
    try:
        config = read_config(name)
        kind, foreign = config.get("model_type"), of_config(config)
        if kind == MODEL_TYPE or (foreign and not foreign.is_in_transformers):
            title = foreign.title if foreign else "released TransNormerLLM"
            raise ValueError(f"a {title} is read from a folder, as `hf download {name}` gives it")
        is_tnl = kind == TnlConfig.model_type
        model, report = (TnlForCausalLM if is_tnl else AutoModelForCausalLM).from_pretrained(
            name, dtype=dtype or "auto", trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # the hub client, transformers and safetensors share no exception type
        raise RunError(
            f"Cannot load {source}: {one_line(error)}. Name a whole export, a run folder or a hub model."
        ) from None
    if faulty := sorted({*report["missing_keys"], *(report["unexpected_keys"] if is_tnl else [])}):
        raise RunError(f"The weights of {source} do not fit its config, as at {faulty[0]}. {COPY_AGAIN}")
    return model.eval()


def read_native_export(folder: Path, dtype: torch.dtype | None) -> TnlForCausalLM:
    """Loads a `format=native` export, such as a Qwen3.5, into tnl's class, which has faster kernels."""
    model, _ = _convert_to_tnl(folder, dtype)
    settings = read_config(folder)
    model.config.update(
        {name: settings.get(name) for name in (*SPECIAL_IDS, DOCUMENT_START, "max_position_embeddings")}
    )
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _convert_to_tnl(folder: Path, dtype: torch.dtype | None) -> tuple[TnlForCausalLM, FolderWeights]:
    """Returns tnl's model for a folder in another layout, and the folder's weights in their stored dtypes."""
    try:
        weights = FolderWeights(folder)
    except (ValueError, TypeError) as error:
        raise RunError(f"Cannot load {folder}: {one_line(error)}.") from None
    config = TnlConfig(**asdict(weights.architecture))
    return model_with_weights(TnlForCausalLM, config, weights, dtype or weights[EMBEDDING].dtype), weights


def _verify_download(source: str, model: Any) -> None:
    """Verifies the files that loading a model from the hub has downloaded, if that model is an export."""
    if model.config.model_type in OUR_TYPES:
        with suppress(EntryNotFoundError):  # Only an export has a record.
            folder = Path(hf_hub_download(source, RECORD)).parent
            for name in (read_record(folder) or {}).get("files", []):
                if name.startswith("user_"):
                    hf_hub_download(source, name)
            verify_folder(folder, is_partial=True)


def find_device(name: str) -> torch.device:
    """Returns the device of that name after trying it. `auto` is a GPU if there is one."""
    try:
        device = torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"device={name} cannot be used: {str(error).splitlines()[0]}. Try device=cpu.") from None
    return device


def place_model(model: Any, device: torch.device) -> Any:
    if isinstance(model, TnlForCausalLM):
        check_device(model.config.architecture, device, model.dtype)
    return model.to(device)


def check_context(model: Any, tokens: int, key: str) -> None:
    """Refuses a length beyond a model's learned position embeddings. tnl's models and rotary ones have no limit."""
    config = model.config
    unlimited = config.model_type == TnlConfig.model_type or hasattr(config, "rope_parameters")
    if not unlimited and tokens > (limit := getattr(config, "max_position_embeddings", tokens)):
        raise ConfigError(f"This model reads at most {limit:,} tokens, and {key} asks for {tokens:,}. Lower it.")


def document_start(model: Any, tokenizer: Any) -> int:
    """Returns the token that preceded each document in training. A chat template may start with another."""
    candidates = (getattr(model.config, DOCUMENT_START, None), tokenizer.bos_token_id, tokenizer.eos_token_id)
    return next(token for token in candidates if token is not None)
