"""A stopped run goes on as if nothing had happened, or says why it cannot."""

import json
import shutil

import pytest
from helpers import slow, worst_error
from ranks import run_ranks
from runs import column, same_weights, train, write_text

from tnl.artifacts.checkpoint import folder as checkpoint_files
from tnl.common.errors import RunError


@pytest.fixture(scope="module")
def stopped(text, tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped")
    run_ranks(1, train, text, run, "checkpoint.every=2", "run.stop_at_step=4")
    return run


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, "parallel.zero_stage=0"),
        (2, "train.precision=bf16 train.length_warmup=[[3,8],[6,16]]"),
        slow(2, "parallel.zero_stage=2"),
        (1, "optimizer.kind=muon train.precision=bf16 data.shuffle_rows=50"),
        slow(2, "optimizer.kind=muon train.precision=bf16 data.shuffle_rows=50"),
        slow(2, "optimizer=muon"),
        (2, "optimizer=muon parallel.zero_stage=3"),
        slow(2, "parallel.zero_stage=3 model.tie_word_embeddings=false"),
    ],
)
@pytest.mark.sampled(2)
def test_four_steps_and_six_equal_ten(text, tmp_path, ranks, settings):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    expected = run_ranks(ranks, train, text, whole, *settings.split())[0][0]
    run_ranks(ranks, train, text, parts, *settings.split(), "run.stop_at_step=4")
    actual, said = run_ranks(ranks, train, text, parts, *settings.split())[0]
    assert "Resumed from step 4" in said
    assert same_weights(actual, expected)
    assert column(parts, "tokens") == list(range(256, 2561, 256))
    for key in ("step", "lr", "loss", "grad_norm", "val_loss"):
        assert column(parts, key) == column(whole, key)


@pytest.mark.parametrize(("stage", "model"), [slow(0, "tnl"), slow(1, "tnl"), slow(2, "llama"), (3, "llama")])
def test_two_ranks_then_one_then_two_continue_one_curve(text, tmp_path, stage, model):
    """LLaMA's norms have weights, which form a second optimizer group."""
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    settings = [f"parallel.zero_stage={stage}", f"model={model}_tiny"]
    expected = run_ranks(1, train, text, whole, *settings)[0][0]
    for ranks, last in ((2, 3), (1, 6), (2, 10)):
        actual = run_ranks(ranks, train, text, parts, *settings, f"run.stop_at_step={last}")[0][0]
    assert column(parts, "loss") == pytest.approx(column(whole, "loss"), rel=1e-5)
    assert worst_error(actual, expected) < 1e-4


@pytest.mark.slow
def test_bf16_resumes_on_another_number_of_ranks_and_another_split(text, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    run_ranks(1, train, text, whole, "train.precision=bf16")
    for ranks, split, last in ((2, 2, 3), (2, 1, 5), (1, 1, 7), (2, 2, 10)):
        run_ranks(
            ranks, train, text, parts, "train.precision=bf16", f"parallel.sequence={split}", f"run.stop_at_step={last}"
        )
    assert column(parts, "loss") == pytest.approx(column(whole, "loss"), rel=5e-3)
    assert column(parts, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=5e-2)


def test_shuffled_rows_keep_their_length(text, tmp_path):
    run_ranks(1, train, text, tmp_path, "data.shuffle_rows=50", "run.stop_at_step=1")
    with pytest.raises(RunError, match=r"train\.seq_len was 32 and is now 16"):
        run_ranks(1, train, text, tmp_path, "data.shuffle_rows=50", "train.seq_len=16")


def test_harmless_changes_pass_and_take_effect(text, run):
    changes = [
        "train.steps=6",
        "train.micro_batch_size=2",
        "validation.every=1",
        "train.recompute=full",
        "train.seq_len=16",
    ]
    frozen = ["optimizer.clip=1e-30", "optimizer.betas=[0,0]", "optimizer.weight_decay=0"]
    before = run_ranks(1, train, text, run, "train.steps=4")[0][0]
    after, said = run_ranks(1, train, text, run, *changes, *frozen)[0]
    assert "train.seq_len was 32 and is now 16" in said
    assert "micro_batch_size was" not in said
    assert column(run, "tokens") == [256, 512, 768, 1024, 1152, 1280]
    assert same_weights(after, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.intermediate_size=96", "model.intermediate_size was 64 and is now 96"),
        ("optimizer=muon", "optimizer.kind was adamw and is now muon"),
        ("data.shuffle_rows=64", "data.shuffle_rows was 0 and is now 64"),
        ("run.seed=1", "run.seed was 0 and is now 1"),
        ("data.path={other}", "the corpus has other tokens"),
        ("data.tokenizer={tokenizer}", "the tokenizer is not the same"),
    ],
)
def test_another_run_is_refused_by_name_and_nothing_is_touched(text, run, tmp_path, change, message):
    tokenizer = shutil.copytree(run / "tokenizer", tmp_path / "tokenizer")
    spec = json.loads((tokenizer / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    (tokenizer / "tokenizer.json").write_text(json.dumps(spec))
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(RunError, match=message):
        run_ranks(1, train, text, run, change.format(other=write_text(tmp_path / "b.jsonl", 1), tokenizer=tokenizer))
    assert {path: path.read_bytes() for path in before} == before


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["manifest.json", "index.json", "optimizer-00000.safetensors"])
def test_a_damaged_checkpoint_gives_a_warning_and_the_one_before(text, run, name):
    losses = column(run, "loss")
    flip_a_bit(checkpoint_files.folder_of(run, 4) / name)
    [(_, said)] = run_ranks(1, train, text, run, "run.stop_at_step=4")
    assert "step 4 is damaged" in said
    assert "Resumed from step 2" in said
    assert column(run, "loss") == losses
    assert checkpoint_files.find_damage(checkpoint_files.folder_of(run, 4)) is None


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(text, run):
    for step in (2, 4):
        (checkpoint_files.folder_of(run, step) / "weights-00000.safetensors").unlink()
    with pytest.raises(RunError, match="Every checkpoint"):
        run_ranks(1, train, text, run)
    assert column(run, "step") == [1, 2, 3, 4]


def test_a_newer_format_is_refused(run):
    manifest = checkpoint_files.folder_of(run, 4) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": checkpoint_files.VERSION + 1}))
    with pytest.raises(RunError, match="Upgrade tnl"):
        checkpoint_files.find_damage(manifest.parent)


def test_the_last_checkpoints_and_every_nth_are_kept(text, run):
    run_ranks(1, train, text, run, "checkpoint.every=1", "checkpoint.keep_last=3", "checkpoint.keep_every=3")
    assert checkpoint_files.saved_steps(run) == [6, 8, 9, 10]


def test_a_finished_run_keeps_the_record_of_its_settings(text, run):
    before = (run / "config.yaml").read_text()
    [(_, said)] = run_ranks(1, train, text, run, "train.steps=4", "optimizer.lr=0.5")
    assert "Nothing is left to train" in said
    assert (run / "config.yaml").read_text() == before
    assert (run / "finished").exists()
