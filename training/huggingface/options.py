"""Declares the options of `tnl export`, apart from its code, so that its help need not import PyTorch."""

import re
from dataclasses import dataclass

from ...common.options import NOT_NEGATIVE, POSITIVE, REQUIRED, Allowed, one_of, option

SIZE = Allowed("a size such as 5GB or 500MB", lambda x: bool(re.fullmatch(r"[1-9][0-9]{0,14}[KMGT]B", x)))


def _is_repository(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


REPOSITORY = Allowed("a name such as user/model, of letters, digits and - _ .", _is_repository)


@dataclass
class ExportOptions:
    """Saves a checkpoint as a HuggingFace model, on a CPU, and checks that it loads with the same logits."""

    run: str = option(REQUIRED, "a run folder")
    out: str = option(REQUIRED, "a new or empty folder")
    step: int | list[int] | None = option(None, "by default the latest; [20,40,60] averages them", NOT_NEGATIVE)
    dtype: str = option("auto", "by default the run's precision", one_of("auto", "fp32", "bf16", "fp16"))
    shard_size: str = option("5GB", "the largest size of a weight file", SIZE)
    max_length: int | None = option(None, "the context that the config names; by default the longest so far", POSITIVE)
    overwrite: bool = option(False, "replace an earlier export, here and on the hub")
    push_to: str | None = option(None, "a hub repository to upload to", REPOSITORY)
    private: bool = option(True, "refuse to upload to a public repository")
    format: str = option(
        "tnl", "native needs no code of ours: it is Ling, Qwen3.5, Kimi, Granite or LLaMA", one_of("tnl", "native")
    )
