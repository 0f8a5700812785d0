"""Reads a model folder as tnl's architecture and tensor names, from any layout that `model/convert` knows."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from ...common.errors import RunError
from ...model.architecture import Architecture
from ...model.configuration import TnlConfig
from ...model.convert.foreign import IDLE_LAYERS, ForeignModel, idle_prefix
from ...model.convert.links import EMBEDDING, HEAD, Link, renamed, their_weights
from ...model.convert.llama import LLAMA_KINDS, llama_architecture, llama_links
from ...model.convert.native import FOREIGN_MODELS, of_config
from ...model.convert.transnormer import MODEL_TYPE as TRANSNORMER
from ...model.convert.transnormer import transnormer_architecture, transnormer_links
from ...model.modeling import TnlForCausalLM
from ...model.stack import check_architecture
from .record import verify_export
from .user_code import check_user_code, refuse_named_code
from .weight_files import Shapes, WeightFiles

log = logging.getLogger(__name__)

LLAMA = "llama"
BODY = "model."


def read_config(folder: Path | str) -> dict[str, Any]:
    """Returns `config.json` as plain values, so that no class that it names is imported."""
    config = PreTrainedConfig.get_config_dict(folder)[0]
    refuse_named_code(config, Path(folder))
    return config


def verify_folder(folder: Path, is_partial: bool = False) -> None:
    """Refuses a model's folder whose files have changed since its export, or whose user-defined layers have."""
    verify_export(folder, is_partial)
    check_user_code(read_config(folder), folder)


def folder_architecture(folder: Path) -> Architecture:
    """Returns the architecture of a folder's model, or raises a `ValueError` if tnl's classes cannot express it."""
    config = read_config(folder)
    kind = config.get("model_type")
    if kind == TnlConfig.model_type:
        return TnlConfig.from_dict(config).architecture
    if kind in LLAMA_KINDS:
        architecture = llama_architecture(AutoConfig.for_model(**config))
    elif foreign := of_config(config):
        architecture = foreign.architecture(config)
    elif kind == TRANSNORMER:
        architecture = transnormer_architecture(config, names=WeightFiles(folder).shapes)
    else:
        native = ", ".join([*LLAMA_KINDS, *(name for known in FOREIGN_MODELS for name in known.model_types)])
        raise ValueError(f"its model_type is {kind}, and only tnl, {native} and {TRANSNORMER} can be trained")
    check_architecture(architecture)
    return architecture


class FolderWeights(Mapping[str, Tensor]):
    """A folder's tensors under the names of our `state_dict`. Each is read from disk when it is asked for.

    Building it checks every name, shape and checksum. `dtype` converts the floating-point tensors.
    """

    def __init__(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        self.architecture = folder_architecture(folder)
        self._folder = folder
        self._dtype = dtype
        self._files = WeightFiles(folder)
        config = read_config(folder)
        kind = config["model_type"]
        self._stored_names = _with_body_prefix(self._files.shapes)
        if foreign := of_config(config):
            self._stored_names = _language_model(self._stored_names, foreign)
        if foreign and config.get("num_nextn_predict_layers"):
            self._drop_prediction_layers(config["num_hidden_layers"], count=config["num_nextn_predict_layers"])
        if config.get(IDLE_LAYERS):
            self._drop_idle_layer()
        links, needed = _links_and_shapes(config, self.architecture, self._stored_names)
        self._links = {name: link for link in links for name in link.ours}
        if self.architecture.tie_word_embeddings:
            self._links[HEAD] = renamed(HEAD, EMBEDDING)
            if HEAD not in self._stored_names:
                del needed[HEAD]
        self._check_shapes(needed)
        if kind != LLAMA:  # transformers' LLaMA ignores extra tensors, such as the rotary frequencies of old files.
            self._refuse_leftovers(needed)
        if self.architecture.tie_word_embeddings and HEAD in needed:
            self._check_tied()
        verify_folder(folder)

    def __getitem__(self, name: str) -> Tensor:
        link = self._links[name]
        x = link.to_ours(*map(self._read, link.theirs))[link.ours.index(name)]
        if name.rpartition(".")[2] in TnlForCausalLM._keep_in_fp32_modules_strict:
            return x.float()
        return x.to(self._dtype) if self._dtype and x.is_floating_point() else x

    def __contains__(self, name: object) -> bool:
        return name in self._links  # The base class would read the tensor.

    def __iter__(self) -> Iterator[str]:
        return iter(self._links)

    def __len__(self) -> int:
        return len(self._links)

    def _read(self, name: str) -> Tensor:
        return self._files.read(self._stored_names[name])

    def _drop_prediction_layers(self, first: int, count: int) -> None:
        """Leaves out the layers of multi-token prediction, which some releases store after the model's own."""
        prefixes = tuple(f"model.layers.{first + n}." for n in range(count))
        self._stored_names = {name: x for name, x in self._stored_names.items() if not name.startswith(prefixes)}

    def _drop_idle_layer(self) -> None:
        for name in [name for name in self._stored_names if name.startswith(idle_prefix(self.architecture))]:
            if self._read(name).any():
                raise self._misfit(f"{name} belongs to an idle layer, and should be zeros")
            del self._stored_names[name]

    def _check_shapes(self, needed: Shapes) -> None:
        for name, shape in needed.items():
            if name not in self._stored_names:
                raise self._misfit(f"{name} is missing")
            if (stored := self._files.shapes[self._stored_names[name]]) != shape:
                raise self._misfit(f"{name} is {list(stored)}, and should be {list(shape)}")

    def _refuse_leftovers(self, needed: Shapes) -> None:
        if leftovers := sorted(self._stored_names.keys() - needed.keys()):
            others = f", as are {len(leftovers) - 1} more" if len(leftovers) > 1 else ""
            raise self._misfit(f"{leftovers[0]} is left over{others}")

    def _check_tied(self) -> None:
        if not torch.equal(self._read(HEAD), self._read(EMBEDDING)):
            raise RunError(
                f"The config of {self._folder} ties the head to the embedding, but its {HEAD} differs. "
                'To use that head, set "tie_word_embeddings": false in its config.json.'
            )

    def _misfit(self, fault: str) -> RunError:
        return RunError(f"The weights of {self._folder} do not fit its config: {fault}. Copy or export it again.")


def _links_and_shapes(
    config: dict[str, Any], architecture: Architecture, names: Collection[str]
) -> tuple[list[Link], Shapes]:
    """Returns the links between our layout and that of a folder's config, and the shapes that its files must hold."""
    kind = config["model_type"]
    with torch.device("meta"):
        ours = TnlForCausalLM(TnlConfig(**asdict(architecture))).state_dict()
    if foreign := of_config(config):
        links = foreign.as_stored(names).links(architecture)
    elif kind == TRANSNORMER:
        links = transnormer_links(architecture, ours)
    else:
        links = llama_links(architecture) if kind in LLAMA_KINDS else [renamed(name, name) for name in ours]
    return links, {name: tuple(x.shape) for name, x in their_weights(links, ours).items()}


def _with_body_prefix(stored: Shapes) -> dict[str, str]:
    """Maps full tensor names to stored ones. transformers saves a model without its head under shorter names."""
    is_body_alone = EMBEDDING.removeprefix(BODY) in stored
    return {BODY + name if is_body_alone else name: name for name in stored}


def _language_model(stored_names: dict[str, str], foreign: ForeignModel) -> dict[str, str]:
    """Keeps only the language model of a multimodal checkpoint, under the names of a text-only model."""
    kept = {own: stored for name, stored in stored_names.items() if (own := foreign.text_name(name))}
    if left_out := len(stored_names) - len(kept):
        log.info("Only the language model is read, and %d other tensors are left out.", left_out)
    return kept
