"""Opens a trained model without loading it, for a run that starts from its weights or learns from it."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...artifacts.checkpoint.folder import read_manifest
from ...artifacts.checkpoint.reading import find_checkpoint
from ...artifacts.checkpoint.run_weights import RunWeights
from ...artifacts.export.hub import model_folder
from ...artifacts.export.record import check_settings_files, read_record
from ...artifacts.export.weights import FolderWeights, folder_architecture
from ...artifacts.run_files import TOKENIZER, is_run_folder
from ...common.errors import ConfigError
from ...model.architecture import Architecture
from .conversion import checkpoint_architecture


class StoredModel:
    """A run's checkpoint, or a model's folder in any layout that tnl's classes can compute.

    Args:
        name: a folder, or a model's name on the hub.
        key: the option that gave the name, for error messages.
        step: the checkpoint of a run. By default it is the latest.
    """

    def __init__(self, name: str, key: str, step: int | None = None) -> None:
        self.folder = folder = model_folder(name, key)
        self.checkpoint = find_checkpoint(folder, step) if is_run_folder(folder) else None
        self.manifest = read_manifest(self.checkpoint) if self.checkpoint else None
        self.tokenizer: Path = folder / TOKENIZER if self.checkpoint else folder
        self.architecture = self._read_architecture(f"{key}={name}")

    def weights(self) -> Mapping[str, Tensor]:
        """Verifies the weights, and returns them under our names. Each is read, in fp32, when it is asked for."""
        if self.checkpoint:
            return RunWeights(self.checkpoint)
        check_settings_files(self.folder)
        return FolderWeights(self.folder, torch.float32)

    def _read_architecture(self, setting: str) -> Architecture:
        if self.checkpoint:
            return checkpoint_architecture(self.checkpoint)
        if not (self.folder / "config.json").is_file():
            raise ConfigError(f"{setting} has no config.json. Name a run, a hub model or what `tnl export` wrote.")
        read_record(self.folder)
        try:
            return folder_architecture(self.folder)
        except (OSError, ValueError, TypeError) as error:
            raise ConfigError(f"A run cannot use {setting}: {error}") from None
