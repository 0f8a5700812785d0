"""Carries a model's context length, stop tokens and chat template from one run to the next, and into exports."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import GenerationConfig

from ...artifacts.checkpoint.folder import Manifest, read_manifest
from ...artifacts.checkpoint.reading import find_checkpoint
from ...artifacts.export.hub import model_folder
from ...artifacts.export.record import read_record
from ...artifacts.export.weights import read_config
from ...artifacts.run_files import TOKENIZER, is_run_folder
from ...common.errors import RunError
from ...configs.schema import Run
from ...data.chat import probe_ids
from ...data.errors import DataError
from ...data.tokenizer import load_tokenizer
from .tokenizer import RESTORE, check_trained_with, folder_tokenizer, run_tokenizer


@dataclass(frozen=True)
class Lineage:
    """What a model inherits from earlier training. Checkpoints store it, so the original model is not needed again."""

    context: int = 0  # the longest sequence length that the model was trained on
    stop_ids: list[int] = field(default_factory=list)
    is_chat: bool = False  # whether the model was fine-tuned on conversations
    chat_template: str | dict[str, str] | None = None
    bos_token: str | None = None  # the BOS token that the template writes
    probe_ids: list[int] | None = None  # the template's prompt for a fixed conversation


def inherited_lineage(run: Run, saved: Manifest | None, parent: Path | None) -> dict[str, Any]:
    """Returns the `lineage` for a run's checkpoints. The run continues from `saved`, its own or `parent`'s."""
    if saved is None and run.init_from and is_run_folder(origin := Path(run.init_from)):
        return asdict(trained_tokenizer(origin, read_manifest(find_checkpoint(origin, run.init_step)))[1])
    if saved is None:
        return asdict(_of_folder(model_folder(run.init_from, "run.init_from")) if run.init_from else Lineage())
    return asdict(trained_tokenizer(parent, saved)[1] if parent and saved.chat else _of_checkpoint(saved))


def trained_tokenizer(run: Path, manifest: Manifest) -> tuple[Any, Lineage]:
    """Returns a checkpoint's tokenizer, and its lineage updated with the stop tokens and template of its own run."""
    lineage = _of_checkpoint(manifest)
    tokenizer = run_tokenizer(run, manifest.chat)
    check_trained_with(run, manifest)
    if manifest.chat:  # the corpora of earlier releases have neither `stop_ids` nor `probe_ids`
        stop_ids = manifest.chat.get("stop_ids") or _as_list(manifest.chat["end_of_turn_id"])
        lineage = replace(lineage, stop_ids=[*stop_ids, *lineage.stop_ids])
    if manifest.chat and (tokenizer.chat_template or manifest.chat.get("probe_ids")):  # Imported ids have no template.
        trained_on = manifest.chat.get("probe_ids") or probe_ids(folder_tokenizer(run / TOKENIZER, fix=RESTORE))
        if probe_ids(tokenizer) != trained_on:
            raise RunError(
                f"The chat template in {run / TOKENIZER} is not the one that the run trained with. {RESTORE}"
            )
        template, bos_token = tokenizer.chat_template, tokenizer.bos_token
        lineage = Lineage(lineage.context, lineage.stop_ids, True, template, bos_token, trained_on)
    elif lineage.chat_template:  # a corpus of text may have been prepared with a tokenizer that lacks it
        tokenizer.chat_template, tokenizer.bos_token = lineage.chat_template, lineage.bos_token
        if "bos_token" not in str(lineage.chat_template):
            tokenizer.bos_token = tokenizer.eos_token
    return tokenizer, lineage


@contextmanager
def with_inherited_template(tokenizer_dir: Path, lineage: dict[str, Any], has_chat: bool) -> Iterator[Path]:
    """Yields the tokenizer for a run's folder. A run on text keeps its model's template there, for later branches."""
    if has_chat or not lineage["chat_template"]:
        yield tokenizer_dir
        return
    tokenizer = load_tokenizer(str(tokenizer_dir))
    tokenizer.chat_template, tokenizer.bos_token = lineage["chat_template"], lineage["bos_token"]
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        yield Path(folder)


def _of_checkpoint(manifest: Manifest) -> Lineage:
    """Returns the lineage that a checkpoint inherited, with the context that its own run trained on."""
    init_from = manifest.config["run"]["init_from"]
    lineage = Lineage(**manifest.lineage or {})
    if manifest.lineage is None and init_from and (Path(init_from) / "config.json").is_file():
        with suppress(RunError, OSError):  # An earlier release's run must open even if its source is damaged.
            lineage = _of_folder(Path(init_from))
    return replace(lineage, context=max(lineage.context, manifest.config["train"]["seq_len"]))


def _of_folder(folder: Path) -> Lineage:
    """Returns the lineage of the model folder that a run starts from."""
    config = read_config(folder)
    config |= config.get("text_config") or {}
    stop_ids = _as_list(config.get("eos_token_id"))
    if (folder / "generation_config.json").is_file():
        stop_ids = _as_list(GenerationConfig.from_pretrained(folder).eos_token_id) or stop_ids
    tokenizer = folder_tokenizer(folder)
    lineage = Lineage(config.get("max_position_embeddings") or 0, stop_ids)
    if tokenizer.chat_template is None:
        return lineage
    with suppress(DataError):  # a template may refuse the fixed conversation, and then there is nothing to compare
        lineage = replace(lineage, probe_ids=probe_ids(tokenizer))
    is_chat = (read_record(folder) or {}).get("chat", True)
    return replace(lineage, is_chat=is_chat, chat_template=tokenizer.chat_template, bos_token=tokenizer.bos_token)


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])
