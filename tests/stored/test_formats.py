"""Files of each stored format still open and mean the same. The export is kept without its generated code."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from ranks import run_ranks
from runs import column, commands

from tnl.configs.load import compose
from tnl.data.sampling.packing import PackedStream
from tnl.data.sampling.stream import TokenStream
from tnl.data.store.corpus import Corpus
from tnl.inference import state
from tnl.inference.engine import Engine
from tnl.inference.requests import RequestError, Sampling
from tnl.training import loop
from tnl.training.huggingface.pretrained import load_pretrained

STORED = Path(__file__).with_name("version_1")
SETTINGS = [
    "model.num_hidden_layers=2", "model.hidden_size=8", "model.num_attention_heads=2", "model.intermediate_size=16",
    "train.seq_len=32", "train.steps=6", "schedule.warmup_steps=2", "optimizer.lr=0.05", "wandb.mode=disabled",
]  # fmt: skip
LOSSES = [
    5.958057,
    5.858372,
    5.476964,
    4.842195,
    4.526973,
    4.411612,
]  # of that release, which saved at step 3 on two ranks
DEEPSPEEDS_MUON = [5.958057, 5.849376, 5.287818, 4.802659, 4.473001, 4.350832]
# Further settings, the losses and their tolerance. All read the corpus of version 1, and saved at step 3 on two ranks.
CHECKPOINTS = {
    "version_1/run": ([], LOSSES, 1e-4),
    "version_2/run": (
        ["optimizer.kind=muon", "train.precision=bf16", "data.shuffle_rows=20"],
        [5.96, 5.8291, 5.2776, 4.7454, 4.3854, 4.2612],
        0.01,  # bf16 rounds differently on each kind of CPU
    ),
    "version_2/muon_stage_0": (["optimizer=muon", "parallel.zero_stage=0"], DEEPSPEEDS_MUON, 1e-4),
    "version_2/muon_stage_2": (["optimizer=muon", "parallel.zero_stage=2"], DEEPSPEEDS_MUON, 1e-4),
    "version_2/muon_stage_3": (["optimizer=muon", "parallel.zero_stage=3"], DEEPSPEEDS_MUON, 1e-4),
    "version_3/run": (  # by the first of two such pairs
        ["optimizer=muon", "parallel.zero_stage=3", "parallel.shard_ranks=2"],
        [5.958056, 5.850741, 5.289433, 4.800922, 4.469503, 4.347592],
        1e-4,
    ),
    "version_4/run": ([], LOSSES, 1e-4),
}


def test_the_shards_hold_the_text():
    corpus = Corpus(STORED / "corpus")
    stored = [bytes(ids[:-1].tolist()).decode() for part in (corpus, corpus.validation) for ids in part.documents()]
    assert sorted(stored) == sorted(
        json.loads(line)["text"] for line in (STORED / "text.jsonl").read_text().splitlines()
    )


def test_the_conversations_are_packed_as_they_were():
    corpus = Corpus(STORED.with_name("version_2") / "corpus")
    batch = PackedStream(corpus, seq_len=80, seed=0).batch(0, 2, 80)
    assert corpus.num_documents == 4
    assert [bytes(row[(row >= 0) & (row < 256)].tolist()) for row in batch.labels] == [
        b"black, and it stays blackwhite",
        b"green as everblue",
    ]


def resume(run, settings):
    loop.train(compose([*SETTINGS, *settings, f"data.path='{STORED / 'corpus'}'", f"run.dir='{run}'"]))


@pytest.mark.parametrize("ranks", [2, 1])
@pytest.mark.parametrize("folder", CHECKPOINTS)
def test_the_run_resumes_along_the_same_curve(tmp_path, folder, ranks):
    settings, losses, tolerance = CHECKPOINTS[folder]
    run = shutil.copytree(STORED.parent / folder, tmp_path / "run")
    run_ranks(ranks, resume, run, settings)
    assert not (run / "metrics.discarded.jsonl").exists()
    assert column(run, "loss") == pytest.approx(losses, abs=tolerance)


@pytest.mark.parametrize("folder", ["version_1/run", "version_2/run", "version_3/run", "version_4/run"])
def test_a_branch_of_the_run_follows_the_same_curve(tmp_path, folder):
    _, losses, tolerance = CHECKPOINTS[folder]
    branch = [
        f"run.branch_from={STORED.parent / folder}",
        f"data.path={STORED / 'corpus'}",
        "parallel.shard_ranks=null",
    ]
    [[_, said]] = run_ranks(
        1, commands, tmp_path, [*branch, "run.dir=same"], [*branch, "run.dir=other", "data.shuffle_rows=3"]
    )
    assert column(tmp_path / "same", "loss") == pytest.approx(losses, abs=tolerance)
    assert f"goes on after its token {'1,280' if folder == 'version_2/run' else 768}" in said


@pytest.mark.parametrize(
    ("source", "next_loss"),
    [
        ("version_1/export", LOSSES[3]),
        ("version_1/run", LOSSES[3]),
        ("version_4/run", LOSSES[3]),
        ("version_2/export", 3.648627),  # with the mixer and every option that this version added
        ("version_3/export", 4.651662),  # likewise
        ("version_3/recurrences", 4.512468),  # GLA, Mamba, the RG-LRU, S5 and RWKV
        ("version_3/native_export", 5.326584),  # Mamba-2, with an idle layer
        ("version_4/experts", 3.885251),  # with a balancing bias and a gated shared expert
        ("version_4/plugins", 5.000289),  # the example mixer and experts, with options of their own
    ],
)
@torch.no_grad()
def test_the_weights_give_the_loss_of_the_next_step(source, next_loss):
    model = load_pretrained(str(STORED.parent / source), device="cpu").model
    batch = TokenStream(Corpus(STORED / "corpus"), 0).batch(3 * 8 * 32, 8, 32)
    loss = model(batch.input_ids, targets=batch.labels, cu_seqlens=batch.cu_seqlens).loss
    assert loss.item() == pytest.approx(next_loss, abs=1e-4)


@pytest.mark.parametrize("file", ["version_2/text.state", "version_3/text.state", "version_3/text_v2.state"])
def test_a_state_goes_on_as_its_text_would(file, monkeypatch):
    path = STORED.parent / file
    model, tokenizer, *_ = load_pretrained(str(path.with_name("export")), device="cpu")
    engine, sampling = Engine(model, tokenizer, max_length=99), Sampling(4, logprobs=0)
    [found] = engine.generate([" and"], sampling, state.TextState.load(path))
    [expected] = engine.generate(["state decay gate norm and"], sampling)
    assert [x.logprob for x in found.scores] == pytest.approx([x.logprob for x in expected.scores], abs=1e-5)
    monkeypatch.setattr(state, "VERSION", 0)
    with pytest.raises(RequestError, match="Upgrade tnl"):
        state.TextState.load(path)


def test_a_state_from_before_checksums_gives_the_right_scores_though_damaged_and_only_to_its_model():
    folder, sampling = STORED.with_name("version_3"), Sampling(2, logprobs=0)
    ours, other = (
        Engine(*load_pretrained(str(x / "export"), device="cpu")[:2], max_length=99) for x in (folder, STORED)
    )
    damaged = state.TextState.load(folder / "text.state")
    for layer in damaged.layers:
        for tensor in layer:
            tensor.zero_()
    [found], [expected] = ours.generate([""], sampling, damaged), ours.generate(["state decay gate norm"], sampling)
    assert found.scores == expected.scores
    with pytest.raises(RequestError, match="another model"):
        other.read("", damaged)
