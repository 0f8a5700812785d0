"""Saves a checkpoint as a transformers model folder, checks that it loads correctly, and uploads it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.utils import logging as transformers_logging

from ...artifacts.checkpoint.folder import read_manifest
from ...artifacts.checkpoint.reading import find_checkpoint, read_mean_weights
from ...artifacts.export.record import CARD, stamp_weights, write_record
from ...artifacts.export.staging import check_replaceable, staged
from ...artifacts.export.weights import read_config
from ...common.errors import ConfigError, RunError, WriteError, one_line
from ...common.files import write_text
from ...common.options import check_values
from ...common.paths import output_folder, user_path
from ...model.architecture import Architecture
from ...model.convert.native import native_architecture, native_weights
from ...model.convert.standalone import add_code
from ...model.modeling import TnlForCausalLM
from .conversion import DTYPES, as_exported, checkpoint_architecture, match_training, tnl_model, weights_dtype
from .engines import adapt_to_engines
from .export_checks import logits_of, random_probe, verify_model, verify_rewrite, verify_tokenizer
from .lineage import trained_tokenizer
from .model_card import model_card, run_facts
from .options import ExportOptions
from .tokenizer import count_ids, describe_vocabulary, keep_as_saved

log = logging.getLogger(__name__)

# An upload deletes these files of an earlier model, which would be loaded instead of ours or together with them.
STALE_FILES = [
    "model*.safetensors", "model.safetensors.index.json", "adapter_config.json", "chat_template.jinja",
    "chat_template.json", "additional_chat_templates/*", "special_tokens_map.json", "added_tokens.json", "user_*.py",
    "tokenizer.model",
]  # fmt: skip


def export(
    run: Path,
    out: Path,
    step: int | list[int] | None = None,
    dtype: str = "auto",
    shard_size: str = "5GB",
    max_length: int | None = None,
    overwrite: bool = False,
    format: str = "tnl",
    conversion: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Writes `out` whole or not at all, and returns the facts in its record. The options are those of `tnl export`.

    If the run ends a `conversion`, that names its `teacher` and the `tokens` of all its runs, for the model card.
    """
    check_values(ExportOptions(str(run), str(out), step, dtype, shard_size, max_length, format=format))
    run = user_path(run, "run")
    out = output_folder(out, "out").resolve()
    check_replaceable(out, overwrite)
    transformers_logging.disable_progress_bar()
    steps: Sequence[int | None] = sorted(set(step)) if isinstance(step, list) else [step]
    if not steps:
        raise ConfigError("step=[] names no checkpoint. List the steps to average, or leave it out.")
    *earlier, checkpoint = (find_checkpoint(run, one) for one in steps)
    manifest = read_manifest(checkpoint)
    tokenizer, lineage = trained_tokenizer(run, manifest)
    dtype = weights_dtype(manifest.config["train"]["precision"]) if dtype == "auto" else dtype
    max_length = max_length or lineage.context
    is_native = format == "native"
    log.info("Exporting step %d in %s.", manifest.step, dtype)

    own = checkpoint_architecture(checkpoint)
    architecture = native_architecture(own, max_length) if is_native else own
    probe = random_probe(own, len(tokenizer))
    weights = read_mean_weights([checkpoint, *earlier])
    if is_native:
        weights = _rewritten(own, architecture, weights, probe[:, :max_length])
    model = tnl_model(architecture, weights, DTYPES[dtype])
    del weights
    if dtype == "fp16" and not logits_of(model, probe).isfinite().all():
        raise RunError("This model's logits are not finite in fp16. Set dtype=bf16 or dtype=fp32.")
    # The reference runs the rounded weights in fp32, so that one tight tolerance serves every dtype.
    expected = logits_of(model.float(), probe)
    if not expected.isfinite().all():
        raise RunError(f"The logits at step {manifest.step} are not finite. Choose an earlier checkpoint with step=N.")
    vocabulary = describe_vocabulary(tokenizer, size=count_ids(tokenizer))
    facts = run_facts(run, manifest, model) | {"dtype": dtype, "vocabulary": vocabulary, "chat": lineage.is_chat}
    if conversion:
        facts["conversion"] = conversion
    if earlier:  # No logged loss belongs to the averaged weights.
        facts |= {"averaged": steps, "loss": None, "val_loss": None}
    model = as_exported(model.to(DTYPES[dtype]), tokenizer, max_length, native=is_native)
    facts["class"] = (model.config.architectures or [type(model).__name__])[0]
    match_training(model, tokenizer, lineage)
    try:
        with staged(out, overwrite) as folder:
            own_code = _save(model, tokenizer, folder, shard_size)
            del model
            facts["logit_difference"] = verify_model(folder, probe, expected, own_code)
            verify_tokenizer(folder, run, vocabulary, lineage)
            write_text(folder / CARD, model_card(out.name, facts, own_code, read_config(folder)))
            write_record(folder, facts)
    except (OSError, SafetensorError) as error:
        # A `WriteError` would name the hidden folder.
        cause = error.__cause__ if isinstance(error, WriteError) else None
        raise RunError(
            f"Cannot write {out}: {one_line(cause or error)}. Free some space, or set another out."
        ) from None
    return facts


def push(folder: Path, repository: str, private: bool, overwrite: bool) -> str:
    """Uploads an export, and returns its address. A repository that exists is written to only with `overwrite`."""
    hub = huggingface_hub.HfApi()
    try:
        created = hub.create_repo(repository, private=private, exist_ok=overwrite)
        # The hub ignores `private` for a repository that exists.
        is_exposed = private and not hub.repo_info(created.repo_id).private
        if not is_exposed:
            hub.upload_folder(repo_id=created.repo_id, folder_path=folder, delete_patterns=STALE_FILES)
    except Exception as error:  # the hub client passes on whatever its HTTP client raises
        raise RunError(
            f"{folder} is complete, but pushing it to {repository} failed: {one_line(error)}. Check `hf auth login`. "
            "Then run the same command with overwrite=true, which also writes to a repository that exists."
        ) from error
    if is_exposed:
        raise RunError(
            f"{folder} is complete, but {repository} is public, so nothing was uploaded. Make that repository private, "
            "set another push_to, or set private=false to publish the model."
        )
    return str(created)


def _rewritten(own: Architecture, native: Architecture, weights: dict[str, Tensor], probe: Tensor) -> dict[str, Tensor]:
    """Converts a run's weights from its `own` architecture to the `native` one, and checks that the logits agree."""
    rewritten = native_weights(own, weights)
    if native != own:
        verify_rewrite(tnl_model(own, weights, torch.float32), tnl_model(native, rewritten, torch.float32), probe)
    return rewritten


def _save(model: Any, tokenizer: Any, folder: Path, shard_size: str) -> bool:
    """Writes the model and its tokenizer. Returns whether the folder carries code."""
    if own_code := isinstance(model, TnlForCausalLM):
        add_code(model, folder)
    model.save_pretrained(folder, max_shard_size=shard_size)
    stamp_weights(folder)
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # tokenizers reports a failed write as a bare Exception
        raise OSError(one_line(error)) from error
    keep_as_saved(folder, model.config.model_type)
    if not own_code:
        adapt_to_engines(folder)
    return own_code
