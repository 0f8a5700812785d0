"""Loads the tokenizer that goes with trained weights, and checks that it fits them."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import TokenizersBackend
from transformers.utils import logging as transformers_logging

from ...artifacts.checkpoint.folder import Manifest
from ...artifacts.export.record import COPY_AGAIN, check_settings_files
from ...artifacts.run_files import TOKENIZER
from ...common.errors import RunError, one_line
from ...data.chat import Template, change_templates
from ...data.errors import DataError
from ...data.store.shards import digest
from ...data.tokenizer import PADDING_TOKEN, Encoder, load_tokenizer
from ...model.convert.llama import LLAMA_KINDS
from ...model.decoding.padding import lift_padding_ban

# A copy of a tokenizer needs these settings too. Not every release of transformers has them all.
SETTINGS = (
    "chat_template", "response_schema", "response_template", "padding_side", "truncation_side", "model_max_length",
    "split_special_tokens",
)  # fmt: skip
RESTORE = "Restore it from the run's corpus, or from a copy of the run."
OUR_TYPES = ("tnl", *LLAMA_KINDS, "qwen3_5_text", "qwen3_5_moe_text", "granitemoehybrid")  # exports' `model_type`s

# AutoTokenizer looks into an export's config, and warns when it may not run the code that defines the config's class.
transformers_logging.get_logger("transformers.configuration_utils").addFilter(
    lambda record: "type `tnl` to instantiate a model of type ``" not in record.getMessage()
)


def run_tokenizer(run: Path, chat: dict[str, Any] | None = None) -> Any:
    """Returns a run's tokenizer, set up to encode as training did. `chat` is the corpus's record of that name.

    End-of-text opens every training document, so it becomes `bos_token` too, unless a template writes that token.
    """
    for path in (run / TOKENIZER, run / TOKENIZER / "tokenizer_config.json"):
        if not path.exists():
            raise RunError(f"{path} is missing. Copy the whole run folder.")
    tokenizer = folder_tokenizer(run / TOKENIZER, fix=RESTORE)
    if tokenizer.is_fast:
        tokenizer = _without_additions(tokenizer)
    if chat and chat.get("tools_as_text"):
        change_templates(tokenizer, lambda source: Template(tokenizer, source).with_tools)
    if chat:
        tokenizer.split_special_tokens = False  # Otherwise the template's special tokens would be tokenised as text.
    if "bos_token" not in str(tokenizer.chat_template):
        tokenizer.bos_token = tokenizer.eos_token
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def folder_tokenizer(folder: Path, fix: str = COPY_AGAIN) -> Any:
    """Loads the tokenizer in a folder. Any error message ends with the advice `fix`."""
    check_settings_files(folder, fix)
    try:
        return load_tokenizer(str(folder.absolute()))  # A relative "bytes" would name the built-in tokenizer.
    except DataError as error:
        if error.__cause__ is None:
            raise
        raise RunError(f"The tokenizer in {folder} cannot be loaded: {one_line(error.__cause__)}. {fix}") from None


def _without_additions(tokenizer: Any) -> TokenizersBackend:
    """Returns a copy of a tokenizer without post-processing, truncation, padding and BPE dropout."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec |= dict.fromkeys(("post_processor", "truncation", "padding"))
    if spec["model"]["type"] == "BPE":
        spec["model"]["dropout"] = None
    settings = {name: value for name in SETTINGS if (value := getattr(tokenizer, name, None)) is not None}
    return TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens=list(tokenizer.extra_special_tokens),
        **tokenizer.special_tokens_map,
        **settings,
    )


def count_ids(tokenizer: Any) -> int:
    """Returns the number of embedding rows that a tokenizer needs."""
    return max(tokenizer.get_vocab().values()) + 1


def reserve_padding(tokenizer: Any, vocab_size: int) -> None:
    """Gives a name to each id that pads the vocabulary, so that a token added later gets an id beyond them."""
    names = [PADDING_TOKEN.format(token) for token in range(count_ids(tokenizer), vocab_size)]
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in names])


def allow_added_tokens(tokenizer: Any, model: Any) -> None:
    """Stops suppressing the ids that once padded the vocabulary, if the user has since added tokens with them."""
    config, vocab_size = model.generation_config, model.config.vocab_size
    if model.config.model_type in OUR_TYPES and (first := lift_padding_ban(config, vocab_size)) is not None:
        in_use = {token for name, token in tokenizer.get_vocab().items() if name != PADDING_TOKEN.format(token)}
        padding = [token for token in range(first, vocab_size) if token not in in_use]
        config.suppress_tokens = [*(config.suppress_tokens or []), *padding] or None


def describe_vocabulary(tokenizer: Any, size: int) -> dict[str, Any]:
    """Returns a digest of the tokens with the first `size` ids, which adding tokens does not change."""
    tokens = sorted((token, name) for name, token in tokenizer.get_vocab().items() if token < size)
    return {"size": size, "digest": digest(tokens)}


def check_trained_with(run: Path, manifest: Manifest) -> None:
    """Refuses a run folder whose tokenizer is not that of its checkpoint."""
    if Encoder(str((run / TOKENIZER).absolute())).fingerprint != manifest.tokenizer:
        raise RunError(f"{run / TOKENIZER} is not the tokenizer that the run trained with. {RESTORE}")


def check_fit(tokenizer: Any, model: Any, source: str, vocabulary: dict[str, Any] | None) -> None:
    """Refuses a tokenizer with ids that the model lacks, or with other tokens than `vocabulary` describes."""
    ids = set(tokenizer.get_vocab().values())
    # Some published tokenizers have image tokens that their model lacks. A text that holds one is refused later.
    ids -= {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    needed = max(*ids, tokenizer.eos_token_id) + 1
    rows = len(model.get_input_embeddings().weight)
    if needed > rows:
        raise RunError(
            f"The tokenizer of {source} has {needed:,} ids, and its model only {rows:,}. Restore the model's own "
            "tokenizer or, if you added tokens, call model.resize_token_embeddings(len(tokenizer)) and save it again."
        )
    if vocabulary is not None and describe_vocabulary(tokenizer, vocabulary["size"]) != vocabulary:
        raise RunError(
            f"The tokenizer of {source} is not the one that its model trained with. Restore that one, or export again."
        )
