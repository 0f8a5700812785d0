"""Reading an export verifies its files and runs none of them, and pushing a private one never publishes it."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from exports import exported, load_remote
from ranks import run_ranks
from runs import SMALL, commands

from tnl.artifacts.export.weights import FolderWeights
from tnl.common.errors import RunError
from tnl.model.configuration import TnlConfig
from tnl.model.convert.standalone import add_code
from tnl.model.modeling import TnlForCausalLM
from tnl.model.registry import find_mixer
from tnl.training.huggingface.export import export, push
from tnl.training.huggingface.pretrained import load_pretrained

READERS = pytest.mark.parametrize("read", [lambda folder: load_pretrained(str(folder)), FolderWeights])
MIXER = """
from tnl.model.mixers.hgrn import {base}


class Mine({base}):
    \"\"\"A user's mixer.\"\"\"

    scale = 1
"""


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(exported().folder, tmp_path / "export"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])


def test_every_file_has_a_checksum(folder):
    checksums = json.loads((folder / "tnl-export.json").read_text())["checksums"]
    assert {*checksums, "tnl-export.json"} == {path.name for path in folder.iterdir()}


@READERS
def test_one_wrong_bit_in_the_weights_is_refused(folder, read):
    flip_last_bit(shard := next(folder.glob("model-*.safetensors")))
    with pytest.raises(RunError, match=f"{shard.name} does not match its checksum"):
        read(folder)


def test_a_damaged_export_from_the_hubs_cache_is_refused(folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--lab--model", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    snapshot = Path(shutil.copytree(folder, repository / "snapshots" / commit))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    load_pretrained("lab/model")
    flip_last_bit(next(snapshot.glob("model-*.safetensors")))
    with pytest.raises(RunError, match="does not match its checksum"):
        load_pretrained("lab/model")


@READERS
def test_a_changed_setting_is_refused_until_its_checksum_is_removed(folder, read):
    edit_json(folder / "config.json", rope_base=20000.0)
    with pytest.raises(RunError, match=r'config.json does not match .* remove its line from "checksums"'):
        read(folder)
    record = folder / "tnl-export.json"
    record.write_text("".join(line for line in record.open() if '"config.json":' not in line))
    read(folder)


@READERS
def test_a_fine_tuned_model_may_be_saved_over_the_export(folder, read):
    model = load_remote(folder)
    model.get_input_embeddings().weight.data.fill_(0.5)
    model.save_pretrained(folder)
    found = read(folder)
    weights = found if isinstance(found, FolderWeights) else found.model.state_dict()
    assert weights["model.embed_tokens.weight"].unique().tolist() == [0.5]


def test_another_exports_weights_that_would_be_loaded_instead_are_refused(folder, tmp_path):
    export(exported().run, tmp_path / "other", step=5)
    shutil.copy(tmp_path / "other" / "model.safetensors", folder)
    with pytest.raises(RunError, match="in place of the exported weights"):
        load_pretrained(str(folder))


def test_the_card_may_be_edited_and_a_folder_of_checkpoints_does_not_make_it_a_run(folder):
    (folder / "README.md").write_text("Mine")
    shutil.copytree(exported().run / "checkpoints" / "step_00000005", folder / "checkpoints" / "step_00000005")
    assert load_pretrained(str(folder)).step == 10


@READERS
def test_a_config_cannot_name_a_mixer_inside_its_folder(folder, read, monkeypatch):
    (folder / "payload.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", mixers=["export.payload.Mixer"])
    monkeypatch.syspath_prepend(folder.parent)  # as `python -m` and notebooks have the working folder
    with pytest.raises(RunError, match="code inside"):
        read(folder)
    assert not (folder / "ran").exists()


def test_a_config_cannot_name_a_kernel_to_download(folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    edit_json(folder / "config.json", attn_implementation="someone/kernel")
    with pytest.raises(RunError, match="names code to download"):
        load_pretrained(str(folder))


@READERS
def test_an_export_is_not_run_on_a_mixer_whose_code_has_changed(folder, tmp_path, read, monkeypatch):
    source = tmp_path / "edited_mixer.py"
    source.write_text(MIXER.format(base=find_mixer("hgrn").__name__))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited_mixer", raising=False)
    model = TnlForCausalLM(TnlConfig(mixers=["edited_mixer.Mine"], num_hidden_layers=1, vocab_size=384))
    out = tmp_path / "own"
    add_code(model, out)
    model.save_pretrained(out)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / name, out)

    source.write_text(source.read_text().replace("A user's", "My") + "# a comment\n")
    read(out)
    source.write_text(source.read_text().replace("scale = 1", "scale = 2"))
    with pytest.raises(RunError, match=r"edited_mixer.Mine is not the code that this model was saved with"):
        read(out)


def test_a_run_is_not_loaded_exported_or_resumed_on_a_mixer_whose_code_has_changed(text, tmp_path, monkeypatch):
    source, run = tmp_path / "trained_mixer.py", tmp_path / "run"
    source.write_text(MIXER.format(base=find_mixer("hgrn").__name__))
    monkeypatch.syspath_prepend(tmp_path)
    words = [*SMALL, f"data.path={text}", f"run.dir={run}", "model.mixers=[trained_mixer.Mine]"]
    run_ranks(1, commands, tmp_path, [*words, "run.stop_at_step=1"])
    load_pretrained(str(run))

    source.write_text(source.read_text().replace("scale = 1", "scale = 2"))
    refusal = "trained_mixer.Mine is not the code that"
    for use in (lambda: load_pretrained(str(run)), lambda: export(run, tmp_path / "out")):
        with pytest.raises(RunError, match=refusal):
            use()
    for said in run_ranks(1, commands, tmp_path, words, [f"run.branch_from={run}", "run.dir=branch"])[0]:
        assert refusal in said
    (run / "layer_code" / "user_trained_mixer.py").unlink()
    assert load_pretrained(str(run)).step == 1


@pytest.mark.parametrize(("private", "is_public"), [(True, True), (True, False), (False, True)])
def test_a_private_push_never_uploads_to_a_public_repository(tmp_path, monkeypatch, private, is_public):
    hub = mock.create_autospec(huggingface_hub.HfApi, instance=True)
    hub.repo_info.return_value = mock.Mock(private=not is_public)
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: hub)
    if private and is_public:
        with pytest.raises(RunError, match="is public, so nothing was uploaded"):
            push(tmp_path, "lab/model", private, overwrite=True)
    else:
        push(tmp_path, "lab/model", private, overwrite=True)
    assert hub.upload_folder.called == (not (private and is_public))
