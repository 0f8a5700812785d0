"""Runs on long documents: shuffled rows, a mix of lengths, and synthetic facts."""

import json
from collections import Counter
from dataclasses import asdict, replace

import pytest
import torch
from ranks import run_ranks
from runs import SMALL, column, commands

from tnl.artifacts.checkpoint.folder import latest_manifest
from tnl.common.errors import ConfigError
from tnl.configs.load import compose
from tnl.data.sampling.stream import TokenStream
from tnl.training.feeding.dataset import check_dataset
from tnl.training.feeding.order import DataOffset, remaining_mix
from tnl.training.feeding.text import open_text
from tnl.training.huggingface.pretrained import load_pretrained
from tnl.training.replay.past_step import PastStep
from tnl.training.start.branch import open_dataset
from tnl.training.start.finding import Start
from tnl.training.step.engine import Engine

BASE = [*SMALL, "data.validation_fraction=0", "validation.every=0"]
SOURCES = ["data.sources.a.path=a.jsonl", "data.sources.b.path=b.jsonl"]
MIXED = [
    *BASE, *SOURCES, "data.sources.facts.path=retrieval:", "data.sources.facts.weight=0.5", "train.seq_len=256",
    "train.batch_size=4", "train.micro_batch_size=2", "train.steps=4", "train.length_mix=[[0,128,1],[0.5,128,0.5]]",
    "train.diagnostics_every=4",
]  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("order")
    for name, letters in {"a": "abcdefgh", "b": "ijklmnop"}.items():
        texts = ("".join(f"{letter}{n}" for n in range(400)) for letter in letters)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder


def watched(folder, *lines):
    """For `run_ranks`: runs these commands, and returns the micro-batches of every step."""
    seen, step = [], Engine.step

    def watch(engine, batches, *arguments, **options):
        seen.append([[x.tolist() for x in batch] for batch in batches])
        return step(engine, batches, *arguments, **options)

    Engine.step = watch
    commands(folder, *lines)
    return seen


@pytest.fixture(scope="module")
def mixed(folder):
    return run_ranks(1, watched, folder, [*MIXED, "run.dir=mixed"])[0]


def dataset_of(*words):
    config = compose([*BASE, *words])
    dataset = open_dataset(config, open_text(config.data, validating=False).mixture, start=None)
    check_dataset(config, dataset)
    return dataset


def test_a_step_reads_many_long_documents_unless_told_not_to(folder):
    def documents(*words):
        rows = dataset_of(f"data.path={folder / 'a.jsonl'}", *words).rows.batch(0, 8, 32).input_ids
        return len(rows[(rows >= ord("a")) & (rows <= ord("z"))].unique())

    assert documents() >= 4
    assert documents("data.shuffle=documents") == 1


def test_lengths_follow_the_schedule_in_micro_batches_of_one_shape(mixed):
    assert {torch.tensor(ids).shape for step in mixed for ids, _, _ in step} == {(2, 256)}
    short_rows = [
        sum(set(range(row, row + 256, 128)) <= set(bounds) for _, _, bounds in step for row in (0, 256))
        for step in mixed
    ]
    assert short_rows == [4, 4, 2, 2]


def test_a_resume_with_more_steps_reads_what_the_whole_run_read(folder, mixed):
    first, second = [*MIXED, "run.dir=halted", "run.stop_at_step=1"], ["run.dir=halted", "train.steps=40"]
    assert run_ranks(1, watched, folder, first, [*second, "run.stop_at_step=4"]) == [mixed]


@pytest.mark.slow
def test_one_then_two_then_one_rank_read_the_same_rows_and_follow_the_same_curve(folder, mixed):
    run_ranks(1, commands, folder, [*MIXED, "run.dir=moved", "run.stop_at_step=1"])
    ranks = run_ranks(2, watched, folder, ["run.dir=moved", "run.stop_at_step=3"])
    assert [first + second for first, second in zip(*ranks)] == mixed[1:3]
    run_ranks(1, commands, folder, ["run.dir=moved"])
    assert column(folder / "moved", "loss") == pytest.approx(column(folder / "mixed", "loss"), abs=1e-5)


@pytest.mark.slow
def test_packed_short_sequences_train_as_they_would_in_rows_of_their_own(folder, mixed):
    words = [*MIXED, "run.dir=frozen", "optimizer.lr=0", "run.stop_at_step=1"]
    run_ranks(1, commands, folder, words)
    model = load_pretrained(str(folder / "frozen"), device="cpu").model
    total = 0
    for ids, labels, bounds in mixed[0]:
        sizes = torch.tensor(bounds).diff().tolist()
        for x, y in zip(*(torch.tensor(z).flatten().split(sizes) for z in (ids, labels))):
            total += torch.nn.functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum").item()
    assert column(folder / "mixed", "loss")[0] == pytest.approx(total / 1024, abs=1e-5)


def test_a_past_step_and_the_losses_by_source_know_the_facts(folder, mixed):
    past = PastStep(folder / "mixed", 4)
    assert [row.input_ids[0].tolist() for row in past.rows] == [row for ids, _, _ in mixed[3] for row in ids]
    sources = set()
    for number, row in enumerate(past.rows):
        passages = list(past.passages(number))
        assert [index for passage in passages for index in range(256)[passage.columns]] == list(range(256))
        for passage in passages:
            text = "".join(map(chr, row.input_ids[0, passage.columns]))
            sources.add(passage.source)
            if passage.source == "facts":
                assert text[0] == text[-1] == "\n"
            else:
                lines = (folder / f"{passage.source}.jsonl").read_text().splitlines()
                assert text.rstrip(chr(256)) in lines[passage.document]
    assert sources == {"a", "b", "facts"}
    assert column(folder / "mixed", "loss/facts")[3] > 0


def test_a_checkpoint_without_a_stored_order_goes_on_in_the_order_of_documents(folder, mixed):
    """Earlier releases stored only these three fields of `origin`."""
    path = f"data.path={folder / 'a.jsonl'}"
    config = compose([*BASE, path, "train.precision=fp32"])
    mixture = open_text(config.data, validating=False).mixture
    origin = {"tokens": 0, "starts": {}, "gaps": []}
    saved = replace(latest_manifest(folder / "mixed"), config=asdict(config), corpus=mixture.fingerprint, origin=origin)
    for is_parent in (False, True):
        dataset = open_dataset(config, mixture, Start(folder / "mixed", saved, is_parent))
        assert dataset.rows.batch(512, 8, 32).labels.equal(
            TokenStream(mixture.corpora["train"], 0).batch(512, 8, 32)[1]
        )


@pytest.mark.slow
def test_no_branch_repeats_a_token_and_one_with_other_weights_skips_none(folder):
    stages = {
        "first": [*BASE, *SOURCES, "data.shuffle=documents", "train.steps=2"],
        "rows": ["run.branch_from=first", "data.shuffle=auto", "train.steps=4"],
        "reweighted": ["run.branch_from=rows", "data.sources.a.weight=3", "train.steps=6"],
        "longer": ["run.branch_from=reweighted", "train.seq_len=64", "train.length_mix=[[0,8,0.5]]", "train.steps=8"],
    }
    lines = [[*words, f"run.dir={name}"] for name, words in stages.items()]
    unchanged = ["run.branch_from=rows", "train.steps=8", "run.dir=unchanged"]
    [[*said, refusal]] = run_ranks(1, commands, folder, *lines, unchanged, ["run.dir=rows", "train.seq_len=16"])
    assert "train.seq_len was 32 and is now 16" in refusal
    assert ["skips the rest" in text for text in said] == [False, False, False, True, False]

    def read(name, steps):
        """The places in the corpus `a` that these steps read."""
        pasts = [PastStep(folder / name, step) for step in steps]
        rows = [(past._dataset, start, past._row_starts.step) for past in pasts for start in past._row_starts]
        pieces = [piece for dataset, *row in rows for piece in dataset.row_pieces(*row) if piece.source == "a"]
        return [place for _, start, end in pieces for place in range(start, end)]

    tokens = read("first", [1, 2]) + read("rows", [3, 4]) + read("reweighted", [5, 6])
    assert set(Counter(tokens).values()) == {1}
    assert read("reweighted", [5, 6]) == read("unchanged", [5, 6, 7])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.length_mix=[[0,8]]", "triples"),
        ("train.length_mix=[[100,8,1]]", "triples"),
        ("train.length_mix=[[0,12,1]]", "must divide train.seq_len=32, not 12"),
        ("train.length_mix=[[0,8,0.6],[0,16,0.6]]", "add up to 1.2"),
        ("train.length_mix=[[0,8,1]] data.reset_documents=false", "needs data.reset_documents=true"),
        ("data.shuffle=rows data.shuffle_rows=8", "takes the place"),
        ("data.path=retrieval:", "plants facts in other text"),
        ("data.sources.a.path={a} data.sources.b.path=retrieval:", "0.03 is about 3%"),
        ("data.sources.a.path={a} data.sources.b.path=retrieval: data.sources.b.weight=0.1", "Raise train.seq_len=32"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_fix(folder, words, message):
    with pytest.raises(ConfigError, match=message):
        dataset_of(*words.format(a=folder / "a.jsonl").split())


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [(100, [[0, 16, 1], [768, 16, 0.5], [768, 32, 0.25]]), (1000, [[0, 16, 0.5], [0, 32, 0.25]])],
)
def test_a_branch_with_another_stream_stays_in_its_parents_stage_of_lengths(tokens, expected):
    parent = DataOffset(length_mix=[[0, 16, 1], [700, 16, 0.5], [700, 32, 0.25]])
    assert remaining_mix(parent, tokens, step_tokens=256) == expected
