"""Records what a release does, for the tests beside this file: its presets and its loss curves.

usage, from the repository: PYTHONPATH=tests python tests/released/record.py [presets] [curves]

Record them again only when a change is meant to alter them.
"""

import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from ranks import run_ranks
from runs import column, small_config, write_text

from tnl.configs.catalogue import preset_names
from tnl.configs.load import compose
from tnl.training import loop
from tnl.training.planning.plan import resolve
from tnl.training.world import World

HERE = Path(__file__).parent
CURVES = {
    "tnl": ["model=tnl_tiny"],
    "tnl, learned decay and angles": ["model.decay=learned", "model.learn_lrpe=true", "model.norm=rms"],
    "tnl, Lightning Attention-1": ["model.linear_kernel=lightning1"],
    "tnl, in segments": ["train.segment_len=12"],
    "selective": ["model=selective_tiny"],
    "hybrid": ["model.mixers=[linear,softmax]"],
    "llama": ["model=llama_tiny"],
    "hgrn": ["model=hgrn_tiny"],
    "tnn": ["model=tnn_tiny", "data.reset_documents=false"],
    "tnl, bf16 and Muon": ["train.precision=bf16", "optimizer.kind=muon"],
}


def settings_of(config):
    return {f"{section}.{key}": value for section, keys in asdict(config).items() for key, value in keys.items()}


def resolved(preset):
    """With every `auto` chosen, for a CPU with 4 GiB."""
    world = World(0, 1, torch.device("cpu"))
    packing = ["data.reset_documents=false"] if preset.startswith("model=tnn") else []
    config = compose([preset, *packing, "train.memory_limit_gib=4"])
    return settings_of(resolve(config, world, vocabulary=50_257))


def record_presets():
    """The default run in full, and how each preset differs from it."""
    default = resolved("model=tnl_tiny")
    presets = {"default": default}
    for preset in (f"{group}={name}" for group, names in preset_names().items() for name in names):
        presets[preset] = {key: value for key, value in resolved(preset).items() if value != default[key]}
    _write(HERE / "presets.json", presets)


def curve_of(folder, overrides):
    """For `run_ranks`: the losses of ten steps, and then the validation loss."""
    loop.train(small_config(write_text(folder / "text.jsonl"), folder / "run", *overrides))
    return [*column(folder / "run", "loss"), column(folder / "run", "val_loss")[-1]]


def record_curves():
    curves = {}
    for name, overrides in CURVES.items():
        with tempfile.TemporaryDirectory() as folder:
            [curves[name]] = run_ranks(1, curve_of, Path(folder), overrides)
    _write(HERE / "curves.json", curves)


def _write(path, entries):
    """One entry a line."""
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for part in sys.argv[1:]:
        {"presets": record_presets, "curves": record_curves}[part]()
