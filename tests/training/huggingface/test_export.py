import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
from exports import KINDS, PROBE, exported, load_remote, train_each
from helpers import error, slow
from ranks import run_ranks
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, TokenizersBackend

from tnl.common.errors import ConfigError, RunError
from tnl.scripts.export import main
from tnl.training.huggingface import export as export_module
from tnl.training.huggingface.export import export
from tnl.training.huggingface.pretrained import load_pretrained

LAYOUTS = [(f"parallel.zero_stage={stage}", f"train.precision={x}") for stage, x in enumerate(["fp32", "bf16"] * 2)]
LAYOUTS += [("optimizer=muon", "train.precision=bf16", "parallel.sequence=3", "train.seq_len=33")]
MORE_LAYOUTS = [(f"parallel.zero_stage={n}", f"train.precision={x}") for n, x in enumerate(["bf16", "fp32"] * 2)]
MORE_LAYOUTS += [
    ("optimizer=muon", x) for x in ("train.precision=bf16", "parallel.zero_stage=2", "parallel.zero_stage=3")
]
MORE_LAYOUTS += [("parallel.sequence=3", "train.seq_len=33", "train.precision=bf16")]


def stored(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module", params=[LAYOUTS, slow(MORE_LAYOUTS)], ids=["each stage", "other layouts"])
def sharded_runs(request, tmp_path_factory, text):
    """On three ranks, which divide no weight evenly."""
    root, shared = tmp_path_factory.mktemp("sharded"), ["train.steps=2", "train.batch_size=3", "model.norm=rms"]
    runs = {root / str(index): [*shared, *layout] for index, layout in enumerate(request.param)}
    return dict(zip(request.param, zip(runs, run_ranks(3, train_each, text, runs)[0])))


@pytest.mark.slow
def test_every_zero_stage_exports_the_engines_weights_and_logits(sharded_runs, tmp_path):
    for layout, (run, (logits, weights)) in sharded_runs.items():
        export(run, tmp_path / "out", dtype="fp32", overwrite=True)
        found = stored(tmp_path / "out")
        assert found.keys() == weights.keys()
        for name, weight in weights.items():
            assert torch.equal(found[name].to(weight.dtype), weight), (layout, name)
            assert not torch.equal(found[name].bfloat16().float(), found[name]), "the fp32 digits were lost"
        reloaded = load_remote(tmp_path / "out", dtype=logits.dtype)
        assert (reloaded(PROBE).logits - logits).abs().max() < 1e-4, layout


def test_exports_work_in_a_process_with_only_torch_and_transformers(tmp_path):
    """The first loads from the hub's cache, where transformers checks the imports of every file."""
    repository, commit = tmp_path / "hub" / "models--lab--tnl-0.1", "0" * 40
    shutil.copytree(exported("tied").folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    torch.save(PROBE, tmp_path / "ids")
    python = os.environ.get("TNL_EXPORT_PYTHON", sys.executable)
    command = [python, "-I", Path(__file__).with_name("use_exports.py"), "ids", "results", "lab/tnl-0.1"]
    environment = os.environ | {
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    others = [exported(kind).folder for kind in KINDS if kind != "tied"]
    subprocess.run([*command, *others], cwd=tmp_path, env=environment, check=True)
    for kind, (name, logits, ids, text) in zip(KINDS, torch.load(tmp_path / "results"), strict=True):
        assert name == ("LlamaForCausalLM" if kind == "llama" else "TnlForCausalLM")
        assert (logits - exported(kind).logits).abs().max() < 1e-4
        assert ids == list("state é".encode())
        model, tokenizer, *_ = load_pretrained(str(exported(kind).run), device="cpu")
        while len(ids) < 16 and ids[-1] != 256:
            ids.append(int(model(torch.tensor([ids])).logits[0, -1, :257].argmax()))
        assert text == tokenizer.decode(ids, skip_special_tokens=True)


def test_two_exports_beside_the_package_each_run_their_own_ops(tmp_path):
    original, changed = exported(), Path(shutil.copytree(exported().folder, tmp_path / "changed"))
    with (changed / "kernels_lightning_chunked.py").open("a") as file:
        file.write("\n_forward = forward\nforward = lambda *args: [-x for x in _forward(*args)]\n")
    first, second, ours = (
        load_remote(original.folder),
        load_remote(changed),
        load_pretrained(str(changed), device="cpu"),
    )
    assert error(second(PROBE).logits, original.logits) > 0.01
    assert error(first(PROBE).logits, original.logits) < 1e-5
    assert error(ours.model(PROBE).logits, original.logits) < 1e-5


@pytest.mark.gpu
def test_an_export_generates_on_the_triton_kernels():
    plain, model = load_remote(exported("untied").folder), load_remote(exported("untied").folder).cuda()
    mask = (torch.arange(70) >= torch.tensor([[67], [0]])).long()
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(PROBE.cuda(), attention_mask=mask.cuda(), **options)
    expected = plain(output.sequences.cpu(), torch.cat([mask, torch.ones(2, 8).long()], 1)).logits[:, 69:-1]
    assert error(torch.stack(output.logits, 1), expected) < 1e-5
    package = type(model).__module__.rpartition(".")[0]
    assert {f"{package}.kernels_lightning_sweep_triton", f"{package}.kernels_lightning_step_triton"} <= set(sys.modules)


def test_the_folder_is_sharded_readable_and_describes_its_run():
    run, folder, _, text = exported()
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    card, last = (folder / "README.md").read_text(), json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert all(
        fact in card for fact in ("2,560 tokens", "step 10 of 10", "bytes", f"{last['val_loss']:.4f}", text.name)
    )
    assert not any(str(text.parent).encode() in data for data in contents(folder).values())
    assert json.loads((folder / "generation_config.json").read_text())["suppress_tokens"] == list(range(257, 384))
    assert not list(exported("llama").folder.glob("*.py"))


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_an_earlier_step_exports_in_a_chosen_dtype(tmp_path, name, dtype):
    main([f"run={exported().run}", f"out={tmp_path}", "step=5", f"dtype={name}", "max_length=4096"])
    at_five = load_pretrained(str(exported().run), step=5, device="cpu").model.state_dict()
    assert all(torch.equal(x, at_five[key].to(dtype)) for key, x in stored(tmp_path).items())
    assert not torch.equal(at_five["model.embed_tokens.weight"], stored(exported().folder)["model.embed_tokens.weight"])
    model = load_remote(tmp_path)
    assert (model.dtype, model.config.max_position_embeddings, model.config.use_cache) == (dtype, 4096, True)


def test_the_exported_tokenizer_adds_no_token_that_training_did_not_see(tmp_path, text):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.train([str(text)], trainers.BpeTrainer(vocab_size=60, special_tokens=["<s>", "</s>"], show_progress=False))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(tmp_path / "bpe")
    overrides = ["model=llama_tiny", "train.steps=1", f"data.tokenizer={tmp_path / 'bpe'}"]
    run_ranks(1, train_each, text, {tmp_path / "run": [*overrides, "model.vocab_size=384"]})
    export(tmp_path / "run", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert [0, *tokenizer("state decay").input_ids] == backend.encode("state decay").ids
    assert tokenizer.bos_token_id == tokenizer.eos_token_id == tokenizer.pad_token_id == 1


def test_nothing_is_overwritten_unasked_and_only_an_export_ever(tmp_path):
    run, out = exported().run, Path(shutil.copytree(exported().folder, tmp_path / "out"))
    (out / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for target, overwrite, message in [
        (out, False, "overwrite=true"),
        (out, True, "delete notes"),
        (tmp_path, True, "not an export"),
    ]:
        with pytest.raises(RunError, match=message):
            export(run, target, overwrite=overwrite)
    assert contents(tmp_path) == before
    (out / "notes.txt").unlink()
    export(run, out, overwrite=True)
    assert [path.name for path in out.glob("*.safetensors*")] == ["model.safetensors"]


def test_a_rewrite_into_a_native_layout_that_changes_the_logits_is_refused(text, tmp_path, monkeypatch):
    run_ranks(1, train_each, text, {tmp_path / "run": ["model=llama_tiny", "model.scale_embedding=true"]})
    rewrite = export_module.native_weights

    def without_the_scale(architecture, weights):
        return rewrite(architecture, weights) | {name: x for name, x in weights.items() if "embed" in name}

    export(tmp_path / "run", tmp_path / "right", format="native")
    monkeypatch.setattr(export_module, "native_weights", without_the_scale)
    with pytest.raises(RunError, match="In the native layout, the logits differ"):
        export(tmp_path / "run", tmp_path / "wrong", format="native")
    assert not (tmp_path / "wrong").exists()


@pytest.mark.parametrize("fault", ["wrong weights", "full disk"])
def test_a_failed_export_leaves_things_as_they_were(tmp_path, monkeypatch, fault):
    out, save = Path(shutil.copytree(exported().folder, tmp_path / "out")), export_module._save

    def faulty_save(model, tokenizer, folder, shard_size):
        own_code = save(model, tokenizer, folder, shard_size)
        if fault == "full disk":
            raise OSError("No space left on device")
        save_file({name: 1.01 * x for name, x in stored(folder).items()}, folder / "model.safetensors")
        return own_code

    monkeypatch.setattr(export_module, "_save", faulty_save)
    before = contents(tmp_path)
    with pytest.raises(RunError, match="No space" if fault == "full disk" else "logits differ"):
        export(exported().run, out, overwrite=True)
    assert contents(tmp_path) == before


def test_bad_requests_name_their_fix(tmp_path):
    run, out = Path(shutil.copytree(exported().run, tmp_path / "run")), tmp_path / "out"
    for path in (run / "checkpoints" / "step_00000010").glob("*.safetensors"):
        path.write_bytes(b"cut")
    for options, message in [({}, "damaged.*step=N"), ({"step": 7}, "steps are 5, 10"), ({"dtype": "int8"}, "bf16"),
                             ({"shard_size": "big"}, "5GB")]:  # fmt: skip
        with pytest.raises((RunError, ConfigError), match=message):
            export(run, out, **options)
    with pytest.raises(RunError, match="no checkpoint"):
        export(tmp_path, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tnl-export.json", {"version": 2}, "version 2.*Upgrade"),
        ("tnl-export.json", {"model": {"new_option": 1}}, "new_option.*Upgrade"),
        ("config.json", {"format_version": 99}, "version 99.*Upgrade"),
        ("config.json", {"num_hidden_layers": 3}, "do not fit"),
        ("config.json", {"hidden_size": "wide"}, "Cannot load"),
        ("tnl-export.json", {"files": 3}, "cannot be read"),
    ],
)
def test_a_newer_or_inconsistent_export_is_refused(tmp_path, file, change, message):
    folder = Path(shutil.copytree(exported().folder, tmp_path / "out"))
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    with pytest.raises(RunError, match=message):
        load_pretrained(str(folder))


def test_pushing_uploads_the_finished_folder_and_a_failure_keeps_it(tmp_path, monkeypatch):
    hub, out = mock.create_autospec(huggingface_hub.HfApi, instance=True), tmp_path / "out"
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: hub)
    words = [f"run={exported().run}", f"out={out}", "push_to=model"]
    hub.create_repo.side_effect = OSError("409 Conflict")
    with pytest.raises(RunError, match=r"is complete.*409"):
        main(words)
    hub.create_repo.assert_called_once_with("model", private=True, exist_ok=False)
    assert (out / "tnl-export.json").exists() and not hub.upload_folder.called
    hub.create_repo.side_effect, hub.create_repo.return_value = None, mock.Mock(repo_id="lab/model")
    main([*words, "overwrite=true"])
    hub.upload_folder.assert_called_once_with(repo_id="lab/model", folder_path=out, delete_patterns=mock.ANY)


@pytest.mark.parametrize("name", ["007 bücher 数据 [a]*'b' ${x}.v1", "bytes", "n" * 255], ids=lambda name: name[:5])
def test_an_awkward_folder_name_exports_and_loads(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    main([f"run={exported().run}", f"out={name}"])
    assert os.listdir() == [name]
    assert error(load_remote(name)(PROBE).logits, exported().logits) < 1e-5
    assert Path(load_pretrained(name).tokenizer_name) == tmp_path / name


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("out=~nobody_here/x", "no user's home"),
        ("run=~nobody_here/x", "no user's home"),
        ("out=", "out is empty"),
        (f"out={__file__}/x", "a file is in the way"),
        ("out=" + "n" * 256, "too long"),
        ("shard_size=" + "9" * 400 + "GB", "5GB"),
        ("push_to=a/b/c", "user/model"),
        ("push_to=", "user/model"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_option_is_refused_before_any_work(tmp_path, monkeypatch, word, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "HfApi", None)
    with pytest.raises(ConfigError, match=message):
        main([f"run={exported().run}", "out=out", word])
    assert not os.listdir()


@pytest.mark.parametrize("file", ["modeling_tnl.py", "model.safetensors", "tokenizer.json", "README.md"])
def test_a_failed_write_of_any_file_is_one_line_and_keeps_the_earlier_export(tmp_path, monkeypatch, file):
    out, save = Path(shutil.copytree(exported().folder, tmp_path / "out")), export_module._save

    def blocked_save(model, tokenizer, folder, shard_size):
        (folder / file).mkdir()
        return save(model, tokenizer, folder, shard_size)

    monkeypatch.setattr(export_module, "_save", blocked_save)
    before = contents(tmp_path)
    with pytest.raises(RunError, match=r"\ACannot write .*/out: .*Is a directory.*another out\.\Z"):
        export(exported().run, out, overwrite=True)
    assert contents(tmp_path) == before


def damaged(path):
    """Damages a file in one way after another, and then restores it."""
    whole = path.read_bytes()
    for data in (whole[: len(whole) // 2], b"\xff\x00", b"[]"):
        path.write_bytes(data)
        yield
    path.unlink()
    if path.name != "tnl-export.json":  # a folder that transformers saved has none
        yield
    path.write_bytes(whole)


@pytest.mark.parametrize(("source", "pattern"), [("folder", "*.json"), ("folder", "*01-of-*"), ("run", "tokenizer/*")])
def test_each_damaged_file_is_refused_in_one_line(tmp_path, source, pattern):
    folder = Path(shutil.copytree(getattr(exported(), source), tmp_path / "copy"))
    paths = list(folder.glob(pattern))
    assert paths
    for path in paths:
        for _ in damaged(path):
            with pytest.raises(RunError, match=r"\A.*/copy.*\Z"):
                load_pretrained(str(folder))


def test_a_damaged_loss_is_left_out_of_the_card(tmp_path):
    run = Path(shutil.copytree(exported().run, tmp_path / "run"))
    (run / "metrics.jsonl").write_text('{"step": 10, "loss": "low", "val_loss": 1.5}\n')
    facts = export(run, tmp_path / "out")
    assert (facts["loss"], facts["val_loss"]) == (None, 1.5)
