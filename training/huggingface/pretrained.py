"""A trained model with its tokenizer, from a run, an export, a released TransNormerLLM or any of transformers'."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging as transformers_logging

from ...artifacts.checkpoint.folder import Manifest, read_manifest
from ...artifacts.checkpoint.reading import find_checkpoint, read_mean_weights
from ...artifacts.run_files import CONFIG, TOKENIZER
from ...common.errors import ConfigError, RunError
from ...common.paths import user_path
from ...data.released_tokenizer import is_released
from ...data.tokenizer import load_tokenizer
from ...model.architecture import KERNEL_OPTIONS, Architecture
from ...model.configuration import TnlConfig
from ...model.convert.foreign import idle_prefix
from ...model.convert.links import their_weights
from ...model.convert.llama import is_llama, llama_config, to_llama_weights
from ...model.convert.native import native_weights, of_architecture, of_model_type
from ...model.convert.transnormer import LRPE_OFFSET, MODEL_TYPE
from ...model.decoding.padding import ban_padding
from ...model.modeling import TnlForCausalLM
from ...model.stack import check_device
from .export_files import RECORD, check_settings_files, one_line, read_record
from .folder_code import refuse_named_code
from .folder_weights import EMBEDDING, HEAD, FolderWeights, read_config, verify_folder
from .lineage import Lineage, trained_tokenizer
from .tokenizer import (
    OUR_TYPES,
    allow_added_tokens,
    check_fit,
    count_ids,
    folder_tokenizer,
    reserve_padding,
)

COPY_AGAIN = "Copy or export the folder again."
UNSTATED_LENGTH = 2048  # what lm-evaluation-harness assumes of a model that names no context
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
DOCUMENT_START = "tnl_document_start_id"  # in a config, if that token is not `bos_token_id`
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# AutoTokenizer looks into an export's config, and warns when it may not run the code that defines the config's class.
transformers_logging.get_logger("transformers.configuration_utils").addFilter(
    lambda record: "type `tnl` to instantiate a model of type ``" not in record.getMessage()
)


class Pretrained(NamedTuple):
    model: Any
    tokenizer: Any
    tokenizer_name: str  # for `Encoder`
    step: int | None  # if known


def load_pretrained(source: str, step: int | None = None, dtype: str = "auto", device: str = "auto") -> Pretrained:
    """Ready to evaluate. `auto` is the stored dtype or the run's precision, and a GPU if there is one."""
    wanted = parse_dtype(dtype)
    target = _device(device)
    path = user_path(source, "model")
    transformers_logging.disable_progress_bar()
    if not (path / "config.json").is_file() and ((path / CONFIG).is_file() or (path / "checkpoints").is_dir()):
        loaded = _from_run(path, step, wanted)
    elif step is not None:
        raise ConfigError(f"step={step} chooses among a run's checkpoints, and {source} is no run folder. Remove it.")
    elif is_released(path):
        loaded = _from_released(path, wanted)
    else:
        loaded = _from_saved_model(source, path, wanted)
    return loaded._replace(model=_placed(loaded.model, target))


def _from_run(run: Path, step: int | None, dtype: torch.dtype | None) -> Pretrained:
    folder = find_checkpoint(run, step)
    manifest = read_manifest(folder)
    refuse_named_code(manifest.config["model"], run)
    tokenizer, lineage = trained_tokenizer(run, manifest)
    dtype = dtype or DTYPES[weights_dtype(manifest.config["train"]["precision"])]
    model = as_exported(checkpoint_model(folder, dtype), tokenizer, lineage.context)
    match_training(model, tokenizer, lineage)
    return Pretrained(model, tokenizer, str(run / TOKENIZER), manifest.step)


def _from_released(folder: Path, dtype: torch.dtype | None) -> Pretrained:
    """A TransNormerLLM in the layout of its release, as our class."""
    tokenizer = folder_tokenizer(folder, fix=COPY_AGAIN)
    model, weights = _as_our_class(folder, dtype)
    for name, parameter in model.named_parameters():
        if name.endswith(LRPE_OFFSET):  # in fp32: rounded, it would not give their angles back
            parameter.data = weights[name]
    check_fit(tokenizer, model, str(folder), vocabulary=None)
    max_length = read_config(folder).get("max_position_embeddings", UNSTATED_LENGTH)
    return Pretrained(as_exported(model, tokenizer, max_length), tokenizer, str(folder.absolute()), step=None)


def _from_saved_model(source: str, path: Path, dtype: torch.dtype | None) -> Pretrained:
    check_settings_files(path, fix=COPY_AGAIN)
    record = read_record(path) or {}
    is_native_export = record and of_model_type(read_config(path).get("model_type"))
    model = _read_native_export(path, dtype) if is_native_export else read_model(source, dtype)
    tokenizer = folder_tokenizer(path, fix=COPY_AGAIN) if path.is_dir() else load_tokenizer(source)
    check_fit(tokenizer, model, source, record.get("vocabulary"))
    if not is_native_export:  # `FolderWeights` has verified that. It comes last, as other checks say more.
        _verify_source(source, path, model)
    allow_added_tokens(tokenizer, model)
    return Pretrained(model, tokenizer, str(path.absolute()) if path.is_dir() else source, record.get("step"))


def _verify_source(source: str, path: Path, model: Any) -> None:
    """Verifies a folder, or the files that loading a model from the hub has downloaded."""
    if path.is_dir():
        verify_folder(path)
    elif model.config.model_type in OUR_TYPES:
        with suppress(EntryNotFoundError):  # it is no export
            folder = Path(hf_hub_download(source, RECORD)).parent
            for name in (read_record(folder) or {}).get("files", []):
                if name.startswith("user_"):
                    hf_hub_download(source, name)
            verify_folder(folder, is_partial=True)


def _read_native_export(folder: Path, dtype: torch.dtype | None) -> TnlForCausalLM:
    """As our class again, which has our kernels."""
    model, _ = _as_our_class(folder, dtype)
    settings = read_config(folder)
    model.config.update(
        {name: settings.get(name) for name in (*SPECIAL_IDS, DOCUMENT_START, "max_position_embeddings")}
    )
    model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _as_our_class(folder: Path, dtype: torch.dtype | None) -> tuple[TnlForCausalLM, FolderWeights]:
    """The model of a folder in another layout, and its weights as they are stored."""
    try:
        weights = FolderWeights(folder)
    except (ValueError, TypeError) as error:
        raise RunError(f"Cannot load {folder}: {one_line(error)}.") from None
    config = TnlConfig(**asdict(weights.architecture))
    return _with_weights(TnlForCausalLM, config, weights, dtype or weights[EMBEDDING].dtype), weights


def check_context(model: Any, tokens: int, key: str) -> None:
    """Our models and rotary ones may go past the context that they name. A table of positions ends there."""
    config = model.config
    unlimited = config.model_type == TnlConfig.model_type or hasattr(config, "rope_parameters")
    if not unlimited and tokens > (limit := getattr(config, "max_position_embeddings", tokens)):
        raise ConfigError(f"This model reads at most {limit:,} tokens, and {key} asks for {tokens:,}. Lower it.")


def weights_dtype(precision: str) -> str:
    """The dtype of a run's weights, which in an FP8 run are bf16."""
    return "bf16" if precision == "fp8" else precision


def parse_dtype(name: str) -> torch.dtype | None:
    if name != "auto" and name not in DTYPES:
        raise ConfigError(f"dtype must be one of auto, {', '.join(DTYPES)}, not {name!r}.")
    return DTYPES.get(name)


def read_model(source: str, dtype: torch.dtype | None) -> Any:
    """Runs no code from the folder: our own models load as this package's class."""
    path = user_path(source, "model")
    if not (path / "config.json").is_file() and (path.exists() or source.startswith((".", "/", "~"))):
        raise RunError(f"{path} has neither config.json nor checkpoints. Name an export or a run folder.")
    check_settings_files(path, fix=COPY_AGAIN)
    name = str(path) if path.exists() else source
    try:
        kind = read_config(name).get("model_type")
        if kind == MODEL_TYPE:
            raise ValueError(f"a released TransNormerLLM is read from a folder, as `hf download {name}` gives it")
        ours = kind == TnlConfig.model_type
        model, report = (TnlForCausalLM if ours else AutoModelForCausalLM).from_pretrained(
            name, dtype=dtype or "auto", trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # the hub client, transformers and safetensors share no exception type
        raise RunError(
            f"Cannot load {source}: {one_line(error)}. Name a whole export, a run folder or a hub model."
        ) from None
    if faulty := sorted({*report["missing_keys"], *(report["unexpected_keys"] if ours else [])}):
        raise RunError(f"The weights of {source} do not fit its config, as at {faulty[0]}. Copy or export it again.")
    return model.eval()


def run_architecture(manifest: Manifest) -> Architecture:
    """With the default kernels, which run anywhere."""
    defaults = {name: getattr(Architecture(), name) for name in KERNEL_OPTIONS}
    try:
        return replace(Architecture(**manifest.config["model"]), **defaults)
    except TypeError as error:
        raise RunError(f"The checkpoint has a model option that this tnl lacks ({error}). Upgrade tnl.") from None


def checkpoint_model(
    folder: Path, dtype: torch.dtype, native: Architecture | None = None, averaged_with: Sequence[Path] = ()
) -> TnlForCausalLM:
    """The trainer's class with a checkpoint's weights, in its own architecture or in its `native_architecture`."""
    architecture = run_architecture(read_manifest(folder))
    weights = read_mean_weights([folder, *averaged_with])
    if native is not None:
        weights = native_weights(architecture, weights)
    return _with_weights(TnlForCausalLM, TnlConfig(**asdict(native or architecture)), weights, dtype)


def as_exported(model: TnlForCausalLM, tokenizer: Any, max_length: int, native: bool = False) -> Any:
    """The class and the settings that an export has. A LLaMA is always native."""
    architecture = model.config.architecture
    if is_llama(architecture):
        weights = to_llama_weights(model.state_dict())
        model = _with_weights(transformers.LlamaForCausalLM, llama_config(architecture), weights, model.dtype)
    elif native:
        model = as_foreign(model)
    ids = {name: getattr(tokenizer, name) for name in SPECIAL_IDS}
    model.config.update(ids | {"max_position_embeddings": max_length})
    model.generation_config = GenerationConfig(**ids)
    ban_padding(model.generation_config, tokens=count_ids(tokenizer), vocab_size=model.config.vocab_size)
    return model


def document_start(model: Any, tokenizer: Any) -> int:
    """The token that precedes a document in the model's training. A chat template may open with another."""
    candidates = (getattr(model.config, DOCUMENT_START, None), tokenizer.bos_token_id, tokenizer.eos_token_id)
    return next(token for token in candidates if token is not None)


def as_foreign(model: TnlForCausalLM) -> Any:
    """A model that has a `native_architecture` and is no LLaMA, as transformers' own class."""
    architecture = model.config.architecture
    foreign = of_architecture(architecture)
    assert foreign is not None
    their_class = getattr(transformers, foreign.class_name)
    config = foreign.config(architecture)
    weights = their_weights(foreign.links(architecture), model.state_dict())
    with torch.device("meta"):
        shapes = their_class(config).state_dict()
    idle = idle_prefix(architecture)
    weights |= {name: torch.zeros(x.shape, dtype=model.dtype) for name, x in shapes.items() if name.startswith(idle)}
    theirs = _with_weights(their_class, config, weights, model.dtype)
    for name, parameter in theirs.named_parameters():
        parameter.data = weights[name]  # a few are wider than the model's dtype, and must stay so
    return theirs


def match_training(model: Any, tokenizer: Any, lineage: Lineage) -> None:
    """Gives the result of `as_exported` its stop tokens, and makes the run's tokenizer fit it."""
    if set(lineage.stop_ids) - {tokenizer.eos_token_id}:
        model.generation_config.eos_token_id = list(dict.fromkeys([*lineage.stop_ids, tokenizer.eos_token_id]))
    if tokenizer.bos_token_id != tokenizer.eos_token_id:
        model.config.update({DOCUMENT_START: tokenizer.eos_token_id})
    tokenizer.model_max_length = max(tokenizer.model_max_length, model.config.max_position_embeddings)
    if not isinstance(model, TnlForCausalLM):  # only our own class can lift the ban on an id that a new token takes
        reserve_padding(tokenizer, model.config.vocab_size)


def _with_weights(model_class: Any, config: Any, weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> Any:
    weights = {name: weights[name] for name in weights if not (name == HEAD and config.tie_word_embeddings)}
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True
    )
    if faulty := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise RunError(f"The checkpoint's weights do not fit its model, as at {faulty[0]}. Use the tnl that wrote it.")
    return model.eval()


def place_model(model: Any, device: str) -> Any:
    """On the device of that name, or with `auto` on a GPU if there is one."""
    return _placed(model, _device(device))


def _placed(model: Any, device: torch.device) -> Any:
    if isinstance(model, TnlForCausalLM):
        check_device(model.config.architecture, device, model.dtype)
    return model.to(device)


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"device={name} cannot be used: {str(error).splitlines()[0]}. Try device=cpu.") from None
    return device
