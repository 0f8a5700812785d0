"""The presets that Hydra can choose from. A model preset is a family at a size, as `llama_1b` or `llama_moe_1b`."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from .schema import Config

FOLDER = Path(__file__).parent
MOE = "moe_"
DEFAULT = "tnl_default"  # This OmegaConf resolver returns a key's default.


def preset_names() -> dict[str, list[str]]:
    """Returns the preset names of each Hydra group, such as `model` or `experiment`."""
    names = {group.name: [file.stem for file in group.glob("[!_]*.yaml")] for group in FOLDER.glob("[!_]*/")}
    names["model"] += [f"{family}_{size}" for family in families() for size in (*sizes(), *expert_sizes())]
    return {group: sorted(set(names[group])) for group in sorted(names)}


def families() -> list[str]:
    return sorted(file.stem for file in (FOLDER / "model" / "family").glob("*.yaml"))


def sizes() -> list[str]:
    return sorted(file.stem for file in (FOLDER / "model" / "size").glob("*.yaml"))


def expert_sizes() -> list[str]:
    """Returns the sizes with experts. Each has about as many active parameters as the dense size that it names."""
    return sorted(MOE + file.stem for file in (FOLDER / "model" / "experts").glob("*.yaml"))


def without_size(preset: str) -> str:
    """Returns the family of a model preset, with `_moe` if it has experts. Any other name stays as it is."""
    family, _, size = preset.rpartition("_")
    return family if family and size in sizes() else preset


def register_presets() -> None:
    """Registers the schema's defaults with Hydra, and a model preset for every family at every size."""
    store = ConfigStore.instance()
    # Hydra cannot add to a typed mapping from the command line, so it gets plain values and `from_values` types them.
    # Each is an interpolation of its default, which tells a key that nobody set from one that was set to its default.
    defaults = asdict(Config())
    tree = OmegaConf.create(defaults)
    # OmegaConf merges a preset's list into the one that the resolver returns, which must therefore be a copy.
    OmegaConf.register_new_resolver(DEFAULT, lambda key: copy.deepcopy(OmegaConf.select(tree, key)), replace=True)
    schema = {
        section: {name: {} if value == {} else unset(f"{section}.{name}") for name, value in keys.items()}
        for section, keys in defaults.items()
    }
    store.store(name="schema", node=schema)
    shapes = {size: _read("size", size) for size in sizes()}
    for size in expert_sizes():
        shapes[size] = shapes[size.removeprefix(MOE)] | _read("experts", size.removeprefix(MOE))
    for family in families():
        traits = _read("family", family)
        adjustments = traits.pop("at_size", {})
        store.store(group="model", name=f"_{family}", node=traits)  # A user's own preset can extend this one.
        for size, shape in shapes.items():
            node = shape | traits | adjustments.get(size.removeprefix(MOE), {})
            store.store(group="model", name=f"{family}_{size}", node=node)
    store.repo["model"] = _SharedGroup(store.repo["model"])


class _SharedGroup(dict):
    """A group of presets that copies of Hydra's store share.

    Hydra deep-copies its whole store for each config, which would take half the time of composing one. Sharing is safe,
    since it also copies each preset that it loads.
    """

    def __deepcopy__(self, memo: dict) -> "_SharedGroup":
        return self


def unset(key: str) -> str:
    """Returns what Hydra holds for a key that no preset and no override has set."""
    return f"${{{DEFAULT}:{key}}}"


def _read(kind: str, name: str) -> dict[str, Any]:
    return yaml.safe_load((FOLDER / "model" / kind / f"{name}.yaml").read_text(encoding="utf-8"))
