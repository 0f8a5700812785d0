import errno
import json
import shlex
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
import yaml
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from tnl.common.errors import ConfigError, RunError, WriteError
from tnl.configs.load import compose
from tnl.data.tokenizer import load_tokenizer
from tnl.eval import comparison
from tnl.scripts.compare import main


def write_run(folder, losses, *overrides):
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(asdict(compose(overrides))))
    lines = ({"step": i, "tokens": 100 * i, "seconds": 2.0, "val_loss": loss} for i, loss in enumerate(losses, 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(folder)


def test_seeds_are_joined_and_other_differences_are_named(tmp_path):
    runs = [
        write_run(tmp_path / "a", [5, None, 3], "optimizer.lr=0.1"),
        write_run(tmp_path / "run.seed=1", [5, None, 4, 1], "optimizer.lr=0.1", "run.seed=1"),
        write_run(tmp_path / "c", [6, 2], "optimizer.lr=0.2"),
        write_run(tmp_path / "d", [7], "model=llama_tiny"),
        write_run(tmp_path / "e", [8], "model=llama_tiny", "model.scale_embedding=true"),
    ]
    main([*runs, f"out={tmp_path / 'out'}"])
    assert (tmp_path / "out" / "compare.md").read_text().splitlines()[2:6] == [
        "| tnl_tiny lr=0.1 | 2 | 300 | 6 | 3.5000 | 3.0000-4.0000 |",
        "| tnl_tiny lr=0.2 | 1 | 200 | 4 | 2.0000 |  |",
        "| llama_tiny | 1 | 100 | 2 | 7.0000 |  |",
        "| llama_tiny scale_embedding=True | 1 | 100 | 2 | 8.0000 |  |",
    ]
    assert (tmp_path / "out" / "compare.png").exists()


def test_the_figure_shows_a_jump_in_the_training_loss_between_two_validations(tmp_path):
    run = write_run(tmp_path / "a", [*[None] * 99, 2])
    metrics = tmp_path / "a/metrics.jsonl"
    losses = [11, *[2] * 49, 2.5, None, *[2] * 48]
    lines = [json.loads(line) | {"loss": loss} for line, loss in zip(metrics.read_text().splitlines(), losses)]
    metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    with mock.patch.object(Figure, "savefig", autospec=True) as save:
        main([run, f"out={tmp_path}"])
    axis = save.call_args.args[0].axes[-1]
    [line] = axis.lines
    assert line.get_xydata().tolist() == [[100 * step, loss] for step, loss in enumerate(losses, 1) if loss]
    assert axis.get_ylabel() == "Training loss" and 2.5 < axis.get_ylim()[1] < 2.6


def test_the_best_value_is_chosen_on_the_seeds_that_all_have_and_an_unfinished_run_loses(tmp_path):
    runs = [
        write_run(tmp_path / "a", [5, 3], "optimizer.lr=0.1"),
        write_run(tmp_path / "unlucky", [5, 9], "optimizer.lr=0.1", "run.seed=1"),
        write_run(tmp_path / "b", [5, 4], "optimizer.lr=0.02"),
        write_run(tmp_path / "diverged", [1, None], "optimizer.lr=0.3"),
        write_run(tmp_path / "muon", [5, 2], "optimizer.lr=0.02", "optimizer.kind=muon"),
    ]
    main([*runs, "best=optimizer.lr", f"out={tmp_path}"])
    lines = (tmp_path / "compare.md").read_text().splitlines()
    assert lines[2] == "| tnl_tiny | 2 | 200 | 4 | 6.0000 | 3.0000-9.0000 |"
    assert [lines[5], *lines[7:9]] == [
        "| Loss at optimizer.lr = | 0.02 | 0.1 | 0.3 |",
        "| tnl_tiny | 4.0000 | **3.0000** | unfinished |",
        "| tnl_tiny optimizer.kind=muon | **2.0000** |  |  |",
    ]
    with pytest.raises(ConfigError, match=r"Did you mean optimizer\.lr"):
        main([*runs, "best=lr", f"out={tmp_path}"])
    with pytest.raises(RunError, match=r"share no run\.seed"):
        main([*runs[1:], "best=optimizer.lr", f"out={tmp_path}"])


def test_each_run_has_the_tokens_and_seconds_that_it_needed_for_a_loss(tmp_path):
    runs = [
        write_run(tmp_path / "slow", [6, 5, 4, 4.5], "model=llama_tiny"),
        write_run(tmp_path / "fast", [5, 3, 2], "model=hgrn_tiny"),
    ]

    def tables(*words):
        main([*runs, f"out={tmp_path}", *words])
        return [line for line in (tmp_path / "compare.md").read_text().splitlines()[4:] if line and "--" not in line]

    assert tables() == [
        "| To a loss of 4.5000 | Tokens | Seconds | Of the slowest |",
        "| llama_tiny | 250 | 5.0 | 100% |",
        "| hgrn_tiny | 125 | 2.5 | 50% |",
    ]
    assert tables("loss=[2,5.5]") == [
        "| To a loss of 2.0000 | Tokens | Seconds | Of the slowest |",
        "| llama_tiny | not reached |  |  |",
        "| hgrn_tiny | 300 | 6.0 | 100% |",
        "| To a loss of 5.5000 | Tokens | Seconds | Of the slowest |",
        "| llama_tiny | 150 | 3.0 | 100% |",
        "| hgrn_tiny | at most 100 | at most 2.0 | at most 67% |",
    ]


def test_runs_that_log_them_show_their_parameters_flops_and_task_scores(tmp_path):
    runs = [write_run(tmp_path / str(seed), [5, 3], f"run.seed={seed}") for seed in (0, 1)]
    for run, score in zip(runs, (0.25, 0.75)):
        path = Path(run, "metrics.jsonl")
        sizes = {"parameters": 50, "active_parameters": 20}
        lines = [x | sizes | {"flops": 120 * x["tokens"]} for x in map(json.loads, path.read_text().splitlines())]
        path.write_text("".join(json.dumps(x | {"task/piqa/acc": score / x["step"]}) + "\n" for x in lines))
    main([*runs, write_run(tmp_path / "old", [6, 4], "model=llama_tiny"), f"out={tmp_path}"])
    assert [line for line in (tmp_path / "compare.md").read_text().splitlines() if line and "--" not in line] == [
        "| Run | Seeds | Parameters | Active | Tokens | FLOPs | Seconds | Loss | Range |",
        "| tnl_tiny | 2 | 50 | 20 | 200 | 2.40e+04 | 4 | 3.0000 | 3.0000-3.0000 |",
        "| llama_tiny | 1 |  |  | 200 |  | 4 | 4.0000 |  |",
        "| Task | tnl_tiny | llama_tiny |",
        "| tokens | 200 |  |",
        "| piqa/acc | 0.2500 |  |",
        "| To a loss of 4.0000 | Tokens | FLOPs | Seconds | Of the slowest |",
        "| tnl_tiny | 150 | 1.80e+04 | 3.0 | 75% |",
        "| llama_tiny | 200 |  | 4.0 | 100% |",
    ]


def test_compilation_is_not_timed_and_a_run_from_before_a_key_existed_is_still_a_seed(tmp_path):
    runs = [write_run(tmp_path / str(seed), [5, 4, 3], f"run.seed={seed}") for seed in (0, 1)]
    for name, old, new in (("config.yaml", "  kind: adamw\n", ""), ("metrics.jsonl", "2.0", "60.0")):
        text = (tmp_path / "0" / name).read_text()
        assert old in text
        (tmp_path / "0" / name).write_text(text.replace(old, new, 1))
    main([*runs, f"out={tmp_path}"])
    [run] = json.loads((tmp_path / "compare.json").read_text())["runs"]
    assert (run["seeds"], [point["seconds"] for point in run["curve"]]) == ([0, 1], [2, 4, 6])


def test_a_key_that_never_differs_alone_is_not_chosen(tmp_path):
    runs = [write_run(tmp_path / name, [1], f"optimizer={name}") for name in ("adamw", "muon")]
    with pytest.raises(RunError, match=r"optimizer\.clip differ too"):
        main([*runs, "best=optimizer.kind", f"out={tmp_path}"])


def test_runs_that_are_behind_are_named_and_do_not_stop_the_rest(tmp_path, caplog):
    runs = [write_run(tmp_path / str(i), x, f"run.seed={i}") for i, x in enumerate(([5, 4], [6], [None]))]
    main([*runs, f"out={tmp_path}"])
    assert "| tnl_tiny | 2 | 100 | 2 | 5.5000 |" in (tmp_path / "compare.md").read_text()
    assert f"{runs[1]} ends early" in caplog.text
    assert f"{runs[2]} has no val_loss" in caplog.text


def test_a_sweeps_own_folder_is_answered_with_its_runs(tmp_path):
    write_run(tmp_path / "a", [1])
    with pytest.raises(RunError, match=r"Name the runs in it: .*/\*"):
        main([str(tmp_path)])


def test_a_run_without_validation_is_refused(tmp_path):
    with pytest.raises(RunError, match=r"validation\.every"):
        main([write_run(tmp_path / "a", [None]), f"out={tmp_path}"])


def test_a_preset_is_composed_once_for_all_the_runs_of_its_name(tmp_path):
    runs = [write_run(tmp_path / lr, [1], f"optimizer.lr={lr}") for lr in ("0.1", "0.2", "0.3")]
    with mock.patch.object(comparison, "preset_defaults", wraps=comparison.preset_defaults) as composed:
        main([*runs, f"out={tmp_path}"])
    composed.assert_called_once_with("tnl_tiny")


def test_that_answer_survives_a_shell(tmp_path):
    sweep = tmp_path / "it's a sweep"
    sweep.mkdir()
    write_run(sweep / "a", [1])
    with pytest.raises(RunError) as refusal:
        main([str(sweep)])
    assert shlex.split(str(refusal.value).rpartition("in it: ")[2]) == [f"{sweep}/*"]


def rename(run, name):
    config = yaml.safe_load(Path(run, "config.yaml").read_text())
    config["run"]["name"] = name
    Path(run, "config.yaml").write_text(yaml.safe_dump(config))
    return run


def test_a_runs_name_stays_as_typed_in_every_report(tmp_path, capsys):
    names = ["cost_$5_vs_$10", "a|b *c*", "[red]bücher ${x}", "007"]
    main([*(rename(write_run(tmp_path / name, [1]), name) for name in names), f"out={tmp_path}"])
    assert [run["label"] for run in json.loads((tmp_path / "compare.json").read_bytes())["runs"]] == names
    page, printed = MarkdownIt().enable("table").render((tmp_path / "compare.md").read_text()), capsys.readouterr().out
    for name in names:
        assert f"<td>{name}</td>" in page
        assert f"| {name} | 1 |" in printed


@pytest.mark.parametrize(
    ("file", "content"),
    [
        *(("config.yaml", text) for text in (b"", b"[1]", b"a: [", b"\xff\0", b"model: {}", b"model: {}\nrun: 1")),
        ("config.yaml", b"model: {}\nrun: {seed: [1]}"),
        ("config.yaml", b"model: {}\nrun: {}\ndata: 5"),
        ("metrics.jsonl", b'{"step": 1, "seconds": 1, "val_loss": 1}\n'),
        ("metrics.jsonl", b'{"step": 1, "tokens": 1, "seconds": null, "val_loss": 1}\n'),
        ("metrics.jsonl", b'{"step": 1, "tokens": 1, "seconds": NaN, "val_loss": 1}\n'),
        ("metrics.jsonl", b'{"step": 1, "tokens": 1, "seconds": 1, "val_loss": "low"}\n'),
    ],
    ids=repr,
)
def test_a_damaged_file_is_named_in_one_line(tmp_path, file, content):
    run = write_run(tmp_path / "a", [1])
    Path(run, file).write_bytes(content)
    with pytest.raises(RunError, match=rf"^{run}/{file} .*[Ll]eave that run out\.$"):
        main([run, f"out={tmp_path / 'out'}"])


def test_lines_that_cannot_be_read_are_counted_aloud_and_nan_is_no_loss(tmp_path, caplog):
    run = write_run(tmp_path / "a", [5, 4, 3, float("nan")])
    metrics = Path(run, "metrics.jsonl")
    metrics.write_text(metrics.read_text().replace('{"step": 2', "\0\0") + '{"step": 5, "tok')
    main([run, f"out={tmp_path}"])
    assert f"1 line(s) of {metrics} cannot be read" in caplog.text
    [entry] = json.loads((tmp_path / "compare.json").read_text())["runs"]
    assert [(point["mean"], point["seconds"]) for point in entry["curve"]] == [(5, 2), (3, 6)]


def test_a_figure_that_cannot_be_written_leaves_the_earlier_comparison_whole(tmp_path):
    out = tmp_path / "out"
    main([write_run(tmp_path / "a", [1]), f"out={out}"])
    earlier = {path: path.read_bytes() for path in out.iterdir()}
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(Figure, "savefig", side_effect=full), pytest.raises(WriteError, match="No space"):
        main([write_run(tmp_path / "b", [2]), f"out={out}"])
    assert {path: path.read_bytes() for path in out.iterdir()} == earlier


def test_runs_are_compared_only_if_they_have_the_same_tokenizer_under_whatever_name(tmp_path, bpe_folder):
    runs = [write_run(tmp_path / name, [1], f"data.tokenizer={name}") for name in "abc"]
    for run, tokenizer in zip(runs, (bpe_folder, bpe_folder, "bytes")):
        load_tokenizer(tokenizer).save_pretrained(Path(run, "tokenizer"))
    with pytest.raises(RunError, match=r"different tokenizers.*bits per byte"):
        main([*runs, f"out={tmp_path / 'out'}"])
    assert not (tmp_path / "out" / "compare.md").exists()
    main([*runs[:2], f"out={tmp_path / 'out'}"])
    assert len(json.loads((tmp_path / "out" / "compare.json").read_text())["runs"]) == 2


def test_runs_that_validated_on_different_texts_are_not_ranked(tmp_path):
    runs = [write_run(tmp_path / name, [3, 2], f"data.path={name}") for name in ("books", "code")]
    with pytest.raises(RunError, match=r"different texts.*data\.validation_path"):
        main([*runs, "best=data.path", f"out={tmp_path}"])
    main([*runs, f"out={tmp_path}"])
    report = (tmp_path / "compare.md").read_text()
    assert "To a loss" not in report and "different texts" in report
    shared = [write_run(tmp_path / name, [3, 2], f"data.path={name}", "data.validation_path=v") for name in "ab"]
    main([*shared, f"out={tmp_path}"])
    assert "To a loss" in (tmp_path / "compare.md").read_text()


def test_a_fine_tune_is_not_averaged_with_a_run_from_scratch(tmp_path):
    runs = [write_run(tmp_path / name, [loss]) for name, loss in (("scratch", 5), ("tuned", 1))]
    config = Path(runs[1], "config.yaml")
    config.write_text(config.read_text().replace("init_from: null", "init_from: base"))
    main([*runs, f"out={tmp_path}"])
    entries = json.loads((tmp_path / "compare.json").read_text())["runs"]
    assert [(x["label"], x["curve"][0]["mean"]) for x in entries] == [("tnl_tiny", 5), ("tnl_tiny init_from=base", 1)]
