"""`tnl batch`."""

import re

import pytest
from ranks import run_ranks
from runs import column, small_config, train, write_text

from tnl.common.errors import RunError
from tnl.scripts import batch
from tnl.training.feeding.text import open_text
from tnl.training.replay.past_step import PastStep
from tnl.training.step.engine import Engine


def train_and_watch(folder, settings):
    seen, step = [], Engine.step

    def watch(engine, batches, *arguments, **options):
        seen.append([row.tolist() for batch in batches for row in batch.input_ids])
        return step(engine, batches, *arguments, **options)

    Engine.step = watch
    train("unused", folder / "run", *settings)
    return seen


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """A run on two ranks with shuffled rows of a mixture, what its ranks read, and its corpora."""
    folder = tmp_path_factory.mktemp("past")
    settings = [
        f"data.sources.{name}.path={write_text(folder / f'{name}.jsonl', seed)}" for seed, name in enumerate("ab")
    ]
    settings += ["data.path=null", "data.shuffle_rows=80", "train.length_warmup=[[2,16]]", "checkpoint.keep_steps=[5]"]
    seen = run_ranks(2, train_and_watch, folder, settings)
    corpora = open_text(small_config("unused", "unused", *settings).data, validating=False).mixture.corpora
    return folder / "run", [first + second for first, second in zip(*seen)], corpora


@pytest.mark.parametrize("step", [1, 3, 10])
def test_the_rows_are_those_that_the_ranks_read_and_each_passage_is_in_its_document(past, step):
    run, seen, corpora = past
    found = PastStep(run, step)
    assert [row.input_ids[0].tolist() for row in found.rows] == seen[step - 1]
    for row, ids in enumerate(seen[step - 1]):
        passages = list(found.passages(row))
        assert [x for passage in passages for x in ids[passage.columns]] == ids
        for passage in passages:
            document = list(corpora[passage.source].documents())[passage.document]
            assert "".join(map(chr, ids[passage.columns])) in "".join(map(chr, document))


def test_a_replay_gives_the_logged_loss(past, capsys):
    run, *_ = past
    batch.main([f"run={run}", "step=6", "replay=true"])
    said = capsys.readouterr().out
    assert f"weights of step 5, which gave that loss: {column(run, 'loss')[5]:.4f}" in said
    assert re.search(r"row \d, [ab], document \d+, \d+ tokens, loss \d", said)


@pytest.mark.parametrize(
    ("words", "message"), [("step=11", "Its last is 10"), ("step=3 replay=true", r"keep_steps=\[2\]")]
)
def test_a_step_that_cannot_be_shown_says_why(past, words, message):
    with pytest.raises(RunError, match=message):
        batch.main([f"run={past[0]}", *words.split()])
