"""Checks that an export computes and tokenises as its run does, before the folder gets its name."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from ...artifacts.export.weights import read_config
from ...artifacts.run_files import TOKENIZER
from ...common.errors import RunError
from ...data.chat import probe_ids
from ...data.tokenizer import PROBE, Encoder, load_tokenizer
from ...model.architecture import Architecture
from ...model.convert.native import of_config
from ...model.convert.their_kernels import without_gpu_kernels
from ...model.modeling import TnlForCausalLM
from .lineage import Lineage
from .pretrained import read_native_export
from .tokenizer import describe_vocabulary

TOLERANCE = 1e-4  # This holds for logits up to 10, and grows with larger ones, as fp32's rounding does.
# Other layouts sum in another order, so the rounding of both sides counts: up to 3e-5 each in four small layers.
FOREIGN_TOLERANCE = 1e-3
# Rounding can turn a router's near tie, which changes the rest of a row. So with experts, only the best row counts.
PROBE_ROWS, EXPERTS_PROBE_ROWS = 2, 4
PROBE_TOKENS = 150  # The test input spans more than two of the kernels' chunks.


def random_probe(architecture: Architecture, ids: int) -> Tensor:
    """Returns the rows of random tokens on which logits are compared."""
    rows = EXPERTS_PROBE_ROWS if architecture.experts else PROBE_ROWS
    return torch.randint(ids, (rows, PROBE_TOKENS), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits_of(model: Any, input_ids: Tensor) -> Tensor:
    return model(input_ids, use_cache=False).logits


def verify_rewrite(own: TnlForCausalLM, rewritten: TnlForCausalLM, probe: Tensor) -> None:
    """Compares a run's model with its equivalent in a native architecture. Both are in fp32."""
    expected = logits_of(own, probe)
    difference = _difference(logits_of(rewritten, probe), expected)
    if expected.isfinite().all() and not difference <= _bound(FOREIGN_TOLERANCE, expected):
        raise RunError(
            f"In the native layout, the logits differ from the checkpoint's by {difference:.2g}, so nothing was "
            "exported. Leave out format=native."
        )


def verify_model(folder: Path, probe: Tensor, expected: Tensor, own_code: bool) -> float:
    """Loads the folder as a user will, through any code of its own. Returns the largest difference in a logit."""
    foreign = of_config(read_config(folder))
    is_foreign = foreign is not None and foreign.is_in_transformers
    if foreign and not is_foreign:
        reloaded = read_native_export(folder, torch.float32)
    else:
        reloaded = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=own_code, dtype=torch.float32)
    with without_gpu_kernels(type(reloaded)) if is_foreign else nullcontext():
        difference = _difference(logits_of(reloaded, probe), expected)
    if not difference <= _bound(FOREIGN_TOLERANCE if is_foreign else TOLERANCE, expected):
        raise RunError(
            f"The reloaded logits differ from the checkpoint's by {difference:.2g}, so nothing was exported. "
            "Try the version of transformers in constraints.txt."
        )
    return difference


def verify_tokenizer(folder: Path, run: Path, vocabulary: dict[str, Any], lineage: Lineage) -> None:
    """Loads the folder's tokenizer, and compares its tokens, a text's ids and a prompt's with training's."""
    reloaded = load_tokenizer(str(folder))
    [trained_on] = Encoder(str((run / TOKENIZER).absolute())).encode([PROBE])
    ids = [*reloaded.encode(PROBE, add_special_tokens=False, verbose=False), reloaded.eos_token_id]
    if ids != trained_on.tolist() or describe_vocabulary(reloaded, vocabulary["size"]) != vocabulary:
        raise RunError(
            "The reloaded tokenizer is not the one that the run trained with, so nothing was exported. "
            "Try the version of transformers in constraints.txt."
        )
    if lineage.probe_ids is not None and probe_ids(reloaded) != lineage.probe_ids:
        raise RunError(
            "The reloaded chat template gives other ids than those that training read, so nothing was exported. "
            "Try the version of transformers in constraints.txt."
        )


def _difference(found: Tensor, expected: Tensor) -> float:
    of_rows = (found - expected).abs().amax((1, 2))
    return float(of_rows.min() if len(of_rows) == EXPERTS_PROBE_ROWS else of_rows.max())


def _bound(tolerance: float, expected: Tensor) -> float:
    return tolerance * max(1.0, float(expected.abs().max()) / 10)
