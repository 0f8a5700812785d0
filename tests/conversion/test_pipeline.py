"""Whole conversions of a tiny teacher, by the command."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pkgutil import resolve_name

import pytest
import torch
from chats import turns
from helpers import slow
from ranks import Ranks, run_ranks
from runs import column, same_weights
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_models import save_transformer

from tnl.artifacts.export.weights import FolderWeights
from tnl.conversion import writing
from tnl.scripts import cli
from tnl.training.huggingface.pretrained import load_pretrained

QUICK = [
    "out=out", "train.seq_len=64", "train.batch_size=2", "train.steps=4", "checkpoint.every=2", "validation.tokens=600",
    "softmax_share=0.34", "eval.trials=1", "eval.depths=0.5", "wandb.mode=disabled", "checkpoint.background=false",
    "tokens=1280",
]  # fmt: skip


def tnl_convert(folder, words, kill=None):
    """For `run_ranks`. Returns all that it printed. `kill` is a function's owner, its name and the fatal call."""
    os.chdir(folder)
    writing.PART_TOKENS = 64
    if kill:
        owner, name, fatal_call = resolve_name(kill[0]), *kill[1:]
        function, calls = getattr(owner, name), []

        def call_or_die(*arguments, **options):
            calls.append(None)
            if len(calls) == fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        setattr(owner, name, call_or_die)
    with redirect_stderr(io.StringIO()) as said, redirect_stdout(said):
        try:
            sys.argv = ["tnl", "convert", *QUICK, *words]
            cli.main()
        except SystemExit as error:
            print(error.code)
    return said.getvalue()


def converted(folder, *words, ranks=1):
    folder.mkdir(exist_ok=True)
    return run_ranks(ranks, tnl_convert, folder, words)[0]


def stages(folder):
    return json.loads((folder / "out-conversion/conversion.json").read_text())["stages"]


def test_a_chat_model_becomes_a_hybrid_with_its_tokenizer_and_a_report(tmp_path, teacher, text):
    said = converted(tmp_path, f"model={teacher}", f"data.path={text}", "train.steps=2", "batch_size=4")
    done = stages(tmp_path)
    assert list(done) == ["write", "copy", "align", "choose", "distill", "long"]
    assert "has no effect" not in said
    [kept], effects = done["choose"]["kept"], done["choose"]["effects"]
    assert effects[kept] == max(effects)

    student, tokenizer, *_ = load_pretrained(str(tmp_path / "out"), device="cpu")
    assert student.config.mixers == ["softmax" if layer == kept else "delta" for layer in range(3)]
    theirs, messages = AutoTokenizer.from_pretrained(teacher), turns("sky", "blue", "snow")
    assert tokenizer.get_vocab() == theirs.get_vocab() and tokenizer.chat_template == theirs.chat_template
    assert tokenizer.apply_chat_template(messages)["input_ids"] == theirs.apply_chat_template(messages)["input_ids"]
    assert {theirs.eos_token_id, 7} <= set(student.generation_config.eos_token_id)
    assert student.config.max_position_embeddings == 128
    assert f"converted from {teacher.name}" in (tmp_path / "out/README.md").read_text()

    # Distillation starts from the teacher's own weights, with the aligned mixers in the other layers.
    chosen, own = FolderWeights(tmp_path / "out-conversion/chosen", torch.float32), FolderWeights(teacher)
    aligned = load_pretrained(str(tmp_path / "out-conversion/align"), device="cpu").model.state_dict()
    is_new = {name: ".mixer" in name and f".{kept}." not in name for name in chosen}
    assert same_weights(chosen, {name: (aligned if new else own)[name] for name, new in is_new.items()})

    report = json.loads((tmp_path / "out-conversion/report.json").read_text())
    [held_out] = report["teacher"]["perplexity"]
    assert (
        f"| Loss on held-out.jsonl | {held_out['loss']:.4f} | {report['student']['perplexity'][0]['loss']:.4f} |"
        in said
    )
    cache = 128 * 2 * 2 * 16 * 4  # bytes in a softmax layer: tokens, k and v, heads, channels
    recurrent = (4 * 16 * 16 + 3 * 3 * 4 * 16) * 4  # the heads' states, and three taps' inputs
    assert [report[role]["decoding"][-1]["state_bytes"] for role in report if role != "stages"] == [
        3 * cache,
        cache + 2 * recurrent,
    ]


KILLS = {
    "write": ("tnl.conversion.writing", "write_text", 2),
    "copy": ("tnl.conversion.students", "linear_weights", 2),
    "align": ("tnl.training.loop", "_take_step", 4),
    "choose": ("tnl.conversion.students", "kept_weights", 1),
    "distill": ("tnl.training.loop", "_take_step", 4),
    "between a run's end and its record": ("tnl.conversion.pipeline", "read_metrics", 1),
    "long": ("tnl.training.loop", "_take_step", 3),
    "export": ("tnl.training.huggingface.export", "write_record", 1),
    "report": ("tnl.conversion.report", "evaluate", 2),
}


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "more"), [(1, []), (2, ["parallel.zero_stage=3", "train.precision=bf16"])])
def test_one_that_is_killed_in_every_stage_ends_as_an_uninterrupted_one(tmp_path, teacher, ranks, more):
    words = [f"model={teacher}", "data.path=teacher:", "batch_size=2", *more]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert "The student is in out" in converted(whole, *words, ranks=ranks)
    broken.mkdir()
    progress = []
    for kill in KILLS.values():
        killed = Ranks(ranks, tnl_convert, broken, words, kill)
        killed.wait()
        assert -signal.SIGKILL in [process.exitcode for process in killed.processes]
        progress.append(len(stages(broken)))
    assert progress == [0, 1, 2, 3, 4, 4, 5, 6, 6]
    said = converted(broken, *words, ranks=ranks)
    assert "Stage" not in said.partition("Scoring")[0] and "Exporting" not in said
    assert same_weights(FolderWeights(broken / "out"), FolderWeights(whole / "out"))
    for run in ("align", "distill", "long"):
        assert column(broken / "out-conversion" / run, "loss") == column(whole / "out-conversion" / run, "loss")
        assert (broken / "out-conversion" / run / "metrics.discarded.jsonl").exists() == (run != "long")


@pytest.mark.slow
def test_one_that_ran_out_of_time_goes_on_after_a_move_on_other_ranks_and_refuses_other_settings(
    tmp_path, teacher, text
):
    shutil.copytree(teacher, tmp_path / "a/teacher")
    words = ["model=teacher", f"data.path={text}", "chat_share=0", "context=64"]
    assert "stopped in its stage copy" in converted(tmp_path / "a", *words, "run.max_hours=1e-9")
    killed = Ranks(1, tnl_convert, tmp_path / "a", words, ("tnl.training.loop", "_take_step", 7))
    killed.wait()
    folder = (tmp_path / "a").rename(tmp_path / "b")
    for word, message in {
        "mixer=kda": "its stage copy ran with mixer=delta",
        "optimizer.lr=0.1": "its stage align ran without optimizer.lr",
        "softmax_share=0.7": "its stage choose ran with softmax_share",
        f"model={teacher}": "it began with model=../teacher",
    }.items():
        assert message in converted(folder, *words, word)
    said = converted(folder, *words, "distill.train.steps=6", ranks=2)
    assert "Moving the checkpoint from 1 ranks to 2" in said and stages(folder)["distill"]["tokens"] == 6 * 128
    (folder / "quiz.jsonl").write_text(json.dumps({"query": "a", "choices": ["b", "c"], "gold": 0}))
    scores = ["eval.tasks=[quiz.jsonl]", "eval.needle=[200]", f"eval.haystack={text}"]
    said = converted(folder, *words, "distill.train.steps=6", *scores)
    assert "| quiz_local, acc" in said and "| Needles at 200 | 0% | 0% |" in said and "Stage 1" not in said


@pytest.mark.parametrize(
    ("kind", "words", "mixers"),
    [
        slow("llama", "mixer=lightning attention=sparse softmax_layers=[1] context=512", "linear sparse"),
        slow("qwen2", "mixer=kda softmax_share=0.5 train.precision=fp8 optimizer=muon context=64", "softmax kda"),
        slow("mistral", "mixer=lightning softmax_share=0 model.decay=fixed", "linear linear"),
    ],
)
def test_each_teacher_takes_each_mixer(tmp_path, text, kind, words, mixers):
    save_transformer(tmp_path / "teacher", kind, hidden_size=64 if kind == "qwen2" else 32)
    said = converted(tmp_path, "model=teacher", f"data.path={text}", "train.diagnostics_every=2", *words.split())
    assert "The student is in out" in said and "has no effect" not in said
    config = load_pretrained(str(tmp_path / "out"), device="cpu").model.config
    assert config.mixers == mixers.split()
    if kind == "llama":  # Beyond the teacher's context, the text teaches, and the positions stretch further.
        assert "of next_token" in said and (config.rope_factor, config.max_position_embeddings) == (16, 512)


@pytest.mark.slow
@pytest.mark.usefixtures("foreign_models_on_a_cpu")
def test_a_qwen3_that_answers_given_questions_becomes_a_native_qwen35(tmp_path, teacher, text):
    (tmp_path / "questions.txt").write_text("sky\ngrass\n")
    converted(tmp_path, f"model={teacher}", f"data.path={text}", "prompts=questions.txt", "format=native")
    lines = [line for path in tmp_path.glob("out-conversion/text/conversations/*") for line in path.open()]
    assert {json.loads(line)["messages"][0]["content"] for line in lines} == {"sky", "grass"}
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path / "out")).__name__ == "Qwen3_5ForCausalLM"


@pytest.mark.gpu
@pytest.mark.parametrize("words", ["mixer=delta", "mixer=kda attention=sparse", "mixer=lightning train.precision=fp8"])
def test_each_stage_runs_on_a_gpu_and_distillation_lowers_the_kl(tmp_path, chat_tokenizer, text, words):
    shape = {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64}
    save_transformer(tmp_path / "teacher", "qwen3", str(chat_tokenizer), num_hidden_layers=3, **shape)
    more = ["model=teacher", f"data.path={text}", "distill.train.steps=60", "distill.optimizer.lr=1e-3", *words.split()]
    subprocess.run([sys.executable, "-m", "tnl.scripts.cli", "convert", *QUICK, *more], cwd=tmp_path, check=True)
    losses = column(tmp_path / "out-conversion/distill", "loss")
    assert sum(losses[-10:]) < sum(losses[:10])
