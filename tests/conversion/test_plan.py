import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tnl.common.errors import RunError
from tnl.common.files import write_text
from tnl.conversion.options import ConvertOptions
from tnl.conversion.pipeline import Conversion
from tnl.conversion.plan import Plan
from tnl.conversion.progress import Progress
from tnl.scripts import convert
from tnl.training.world import World

STORED = Path(__file__).parents[1] / "stored/version_4/conversion"


def test_the_runs_share_the_tokens_and_take_the_shared_keys_and_their_own(tmp_path, teacher):
    options = ConvertOptions(str(teacher), str(tmp_path / "out"), tokens="500M", context=1024, softmax_layers=[1])
    words = ["data=fineweb_edu", "schedule.warmup_steps=7", "train.precision=fp8", "distill.optimizer.lr=0.5"]
    plan = Plan(options, [*words, "long.data.path=books", "long.train.steps=3"], World(0, 24, torch.device("cpu")))
    align, distill, long = plan.configs.values()
    assert (align.train.tokens, distill.train.tokens, long.train.steps) == (100e6, 300e6, 3)
    assert [run.objective.kind for run in (align, distill, long)] == ["alignment", "distillation", "next_token"]
    assert [run.train.precision for run in (align, distill, long)] == ["bf16", "fp8", "fp8"]
    assert all(run.train.batch_size % 24 == 0 and run.schedule.warmup_steps == 7 for run in (align, distill, long))
    assert (align.optimizer.lr, distill.optimizer.lr) == (pytest.approx(0.003, rel=0.1), 0.5)  # of an RMS of 0.1
    assert (long.model.rope_factor, long.model.rope_original_length) == (8, 128)
    assert align.data.tokenizer == str(teacher) and align.data.sources["train"].subset == "sample-10BT"
    assert (long.data.sources["train"].path, long.data.sources["train"].subset) == ("books", None)
    assert long.data.sources["teacher_chat"].weight == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.path=null", "Name the text with data.path"),
        ("train.tokens=5M", "differs between the runs"),
        ("data.tokenizer=bytes", "sets data.tokenizer by itself"),
        ("long.train.seq_len=256", "Set context instead"),
        ("long.optimizer.lr=1", "no long run at a context of 128"),
        ("model.hidden_size=64", "model.hidden_size follows from the teacher"),
        ("softmax_layers=[3]", "some of the layers from 0 to 2"),
        ("tokens=many", "tokens must be a whole number"),
        ("distill.optimizer.rl=1", "Did you mean optimizer.lr"),
        ("run.dir=out/stages", "lies in out"),
        ("out=.", "is not empty"),
        ("run.dir=papers", "holds files that are not a conversion's"),
        ("eval.out=x", "sets eval.out by itself"),
        ("mixer=lightning format=native", "Leave out format=native"),
    ],
)
def test_a_mistake_is_refused_before_any_file_is_written(tmp_path, monkeypatch, teacher, text, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "papers/draft").mkdir(parents=True)
    with pytest.raises((ValueError, RunError), match=message):
        convert.main([f"model={teacher}", "out=out", f"data.path={text}", *words.split()])
    assert [path.name for path in tmp_path.iterdir()] == ["papers"]


def test_a_stored_record_opens_and_a_newer_or_damaged_one_is_refused(tmp_path):
    assert Progress(STORED).stages["choose"]["kept"] == [0]
    path = Path(shutil.copy(STORED / "conversion.json", tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(RunError, match="Upgrade tnl"):
        Progress(tmp_path)
    path.write_text(path.read_text()[:-9])
    with pytest.raises(RunError, match="is damaged"):
        Progress(tmp_path)


def test_other_weights_under_the_teachers_name_and_other_settings_for_begun_text_are_refused(tmp_path, teacher):
    own = shutil.copytree(teacher, tmp_path / "teacher")

    def begin(tokens):
        options = ConvertOptions(model=str(own), out=str(tmp_path / "out"), tokens=str(tokens))
        Conversion(Plan(options, ["data.path=teacher:", "train.seq_len=64"], World.find()), None)._progress.save()

    begin(512)
    begin(1024)  # Nothing is written yet.
    write_text(tmp_path / "out-conversion/text/documents/00000.jsonl", "")
    with pytest.raises(RunError, match=r"its teacher wrote with align.train.tokens="):
        begin(51200)
    weights = load_file(own / "model.safetensors")
    save_file({name: 2 * x for name, x in weights.items()}, own / "model.safetensors", {"format": "pt"})
    with pytest.raises(RunError, match="have changed since"):
        begin(1024)
