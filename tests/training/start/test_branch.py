"""A branch goes on from its parent's weights, optimizer and place in each source."""

import json
import shutil

import pytest
import torch
from ranks import run_ranks
from runs import SMALL, column, commands, write_text

from tnl.artifacts.checkpoint.reading import find_checkpoint, read_weights
from tnl.data.cache import open_corpus
from tnl.data.sampling.stream import TokenStream
from tnl.training.replay.past_step import PastStep

STEP_TOKENS = 8 * 32
BRANCH = ["run.branch_from=parent", "run.branch_step=4"]
REMIXED = ["data.sources.a.weight=5", "train.seq_len=16", "train.batch_size=24", "train.steps=20"]
CHILDREN = {
    "same": [],
    "remixed": REMIXED,
    "other": ["data.path=b.jsonl", "train.steps=7"],
    "skipping": ["run.skip_steps=[6,7]", "train.steps=8"],
    "annealed": ["schedule.kind=wsd", "train.steps=8", "schedule.decay_steps=4", "schedule.final_ratio=0"],
    "halted": [*REMIXED, "run.stop_at_step=9"],
}


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def grow(folder):
    sources = ["data.sources.a.path=a.jsonl", "data.sources.b.path=b.jsonl", "data.validation_fraction=0"]
    commands(folder, [*SMALL, *sources, "validation.every=0", "checkpoint.keep_steps=[4]", "run.dir=parent"])
    before = contents(folder / "parent")
    said = commands(folder, *([*BRANCH, f"run.dir={name}", *words] for name, words in CHILDREN.items()))
    grandchild = ["run.branch_from=remixed", "run.dir=grandchild", "data.sources.b.weight=9", "train.steps=24"]
    commands(folder, ["run.dir=halted"], grandchild)
    return dict(zip(CHILDREN, said)), contents(folder / "parent") == before


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    for seed, name in enumerate("ab"):
        write_text(folder / f"{name}.jsonl", seed)
    [(said, is_parent_untouched)] = run_ranks(1, grow, folder)
    assert is_parent_untouched
    return folder, said


def read_by_source(run, steps):
    """The inputs that each source gave to these steps, in order."""
    read = {}
    for step in steps:
        past = PastStep(run, step)
        for row, batch in enumerate(past.rows):
            for passage in past.passages(row):
                read.setdefault(passage.source, []).extend(batch.input_ids[0, passage.columns].tolist())
    return read


def test_with_nothing_changed_it_repeats_its_parent_bit_for_bit(family):
    folder, said = family
    assert "Branched from step 4" in said["same"]
    for key in ("loss", "grad_norm", "lr", "source_tokens"):
        assert column(folder / "same", key) == column(folder / "parent", key)
    last = [read_weights(find_checkpoint(folder / name, 10)) for name in ("parent", "same")]
    assert all(torch.equal(x, last[1][name]) for name, x in last[0].items())
    record = json.loads((folder / "same" / "branch.json").read_text())
    assert (record["parent"], record["step"]) == (str(folder / "parent"), 4)


def test_under_new_mixtures_lengths_and_batches_no_source_repeats_or_skips_a_token(family):
    folder, _ = family
    stages = {"parent": range(1, 5), "remixed": range(5, 21), "grandchild": range(21, 25)}
    read = [read_by_source(folder / name, steps) for name, steps in stages.items()]
    for source in "ab":
        tokens = [token for stage in read for token in stage.get(source, [])]
        alone = TokenStream(open_corpus(str(folder / f"{source}.jsonl")), seed=0)
        assert tokens == alone.read(0, len(tokens)).tolist()
        assert column(folder / "grandchild", "source_tokens")[-1][source] == len(tokens)
    assert len(read[1]["a"]) > 3 * len(read[1]["b"]) > 0


def test_a_source_is_known_by_its_tokens_and_not_by_its_name(family):
    folder, _ = family
    before = read_by_source(folder / "parent", range(1, 5)).get("b", [])
    after = read_by_source(folder / "other", range(5, 8))["train"]
    alone = TokenStream(open_corpus(str(folder / "b.jsonl")), seed=0)
    assert before + after == alone.read(0, len(before) + 3 * STEP_TOKENS).tolist()


def test_a_branch_resumes_bit_for_bit(family):
    folder, _ = family
    assert column(folder / "halted", "loss") == column(folder / "remixed", "loss")


def test_skipped_steps_data_is_left_out(family):
    folder, _ = family
    assert read_by_source(folder / "skipping", range(5, 9)) == read_by_source(folder / "parent", [5, 8, 9, 10])
    losses = [column(folder / name, "loss") for name in ("skipping", "parent")]
    assert losses[0][4] == losses[1][4]


def test_a_new_schedule_anneals_from_the_branch_on(family):
    folder, _ = family
    assert column(folder / "annealed", "lr")[4:] == pytest.approx([0.0075, 0.005, 0.0025, 0])


def test_on_two_ranks_it_follows_its_parents_curve(family, tmp_path):
    folder, _ = family
    run_ranks(2, commands, folder, [*BRANCH, f"run.dir={tmp_path / 'run'}"])
    assert column(tmp_path / "run", "loss") == pytest.approx(column(folder / "parent", "loss"), abs=1e-4)


def test_what_cannot_be_a_branch_is_refused_with_the_fix(family, tmp_path):
    folder, _ = family
    damaged = shutil.copytree(folder / "parent", tmp_path / "damaged")
    next(find_checkpoint(damaged, 4).glob("*optim*")).write_bytes(b"")
    new = f"run.dir={tmp_path / 'run'}"
    mistakes = {
        "one of 4, 10": ["run.branch_from=parent", "run.branch_step=5", new],
        "holds no checkpoint": ["run.branch_from=nowhere", new],
        "a branch needs its own folder": [*BRANCH, "run.dir=parent"],
        "holds another run": ["run.branch_from=parent", "run.branch_step=10", "run.dir=same"],
        "model.hidden_size was 32 and is now 64": [*BRANCH, new, "model.hidden_size=64"],
        "an earlier run.branch_step": [*BRANCH, new, "run.skip_steps=[4]"],
        "Leave out run.skip_steps": [*BRANCH, new, "run.skip_steps=[6]", "data.sources.a.weight=2"],
        "The parent's checkpoint is damaged": [f"run.branch_from={damaged}", "run.branch_step=4", new],
    }
    [said] = run_ranks(1, commands, folder, *mistakes.values())
    for message, output in zip(mistakes, said):
        assert message in output.splitlines()[-1]
