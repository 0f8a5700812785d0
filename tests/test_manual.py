"""What the README and docs/ tell a user to type."""

import importlib
import io
import json
import random
import re
import shlex
import shutil
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean

import pytest
import torch
from exports import exported, load_remote
from ranks import run_ranks

from tnl.configs.load import compose
from tnl.configs.overrides import as_override, check_overrides
from tnl.scripts import cli

ROOT = Path(__file__).parents[1]
PATHS = (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*/*.md"))
PAGES = {path.name: path.read_text() for path in PATHS}
RESULTS = ROOT / "docs" / "results"
QUICK = ["train.steps=2", "train.seq_len=32", "validation.tokens=64", "wandb.mode=disabled"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(page):
    """The words of each `tnl` command, and of each `train.py` as `tnl train`."""
    for block in blocks(page, "bash"):
        for line in block.replace("\\\n", " ").splitlines():
            line = re.sub(r"^(python|torchrun .*|deepspeed) train\.py", "tnl train", line)
            if line.startswith("tnl ") and "$" not in line:
                yield [word for word in shlex.split(line, comments=True) if word != "..."]


def test_every_training_command_has_real_keys_and_presets(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    found = [words[2:] for page in PAGES for words in commands(page) if words[1] == "train"]
    assert len(found) > 20
    for words in found:
        is_sweep = any(word.startswith(("--multirun", "experiment=")) for word in words)
        check_overrides([as_override(word, sweep=is_sweep) for word in words if "=" in word])
        if not is_sweep and not re.search("parallel.sequence|branch_from", " ".join(words)):
            compose(words)


def test_every_other_command_has_real_options(monkeypatch):
    class Parsed(Exception):
        pass

    found = [words for page in PAGES for words in commands(page) if words[1] != "train"]
    assert {words[1] for words in found} == set(cli.VERBS) - {"train"}
    for _, verb, *words in found:
        module = importlib.import_module(f"tnl.scripts.{verb}")

        def parse_and_stop(*arguments, parse=module.parse, **options):
            parse(*arguments, **options)
            raise Parsed

        with monkeypatch.context() as patch, pytest.raises(Parsed):
            patch.setattr(module, "parse", parse_and_stop)
            module.main(words)


def follow(folder, lines):
    """Runs commands in a folder, with short runs on a small text."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for words in lines:
            words = [
                found for word in words for found in (sorted(map(str, Path().glob(word))) if "*" in word else [word])
            ]
            patch.setattr("sys.argv", [*words, *(QUICK if words[1] == "train" else [])])
            cli.main()


@pytest.mark.slow
def test_the_commands_for_a_cpu_run(text, tmp_path):
    sweep, compare = (words for words in commands("comparisons.md") if "runs/tiny" in " ".join(words))
    after_training = [words for words in commands("README.md") if words[1] in ("export", "generate", "eval")]
    resume = next(words for words in commands("training.md") if words[2] == "run.dir=runs/mine")
    (tmp_path / "held_out.jsonl").write_text("".join(text.read_text().splitlines(keepends=True)[:3]))
    first = ["tnl", "train", "run.dir=runs/mine", "run.stop_at_step=1", f"data.path={text}"]
    run_ranks(1, follow, tmp_path, [[*sweep, f"data.path={text}"], compare, first, resume, *after_training])
    assert len(list(tmp_path.glob("runs/tiny/*/finished"))) == 6
    assert (tmp_path / "runs/mine/finished").exists()
    assert (tmp_path / "exports/mine/model.safetensors").exists()
    assert list(tmp_path.glob("scores/*.json"))


def walk_through(folder, page):
    """Runs all of a page's code as it stands, and returns what the last command printed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for code in blocks(page, "python"):
            exec(code, {})
        for words in commands(page):
            patch.setattr("sys.argv", words)
            with redirect_stdout(io.StringIO()) as printed:
                cli.main()
    return printed.getvalue()


@pytest.mark.slow
def test_the_tutorial_runs_from_its_plan_to_a_chat_model(tmp_path):
    assert run_ranks(1, walk_through, tmp_path, "tutorial.md") == ["Hello!\n"]
    assert (tmp_path / "scores/series.png").exists()


def run_python(folder, code):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        names = {}
        exec(code, names)
    return type(names["model"]).__name__


def test_the_supported_names_exist_and_their_example_runs(text, tmp_path):
    rows = re.findall(r"^\| `(tnl\.[\w.]+)` \| (.*?) \|", PAGES["python.md"], re.MULTILINE)
    assert len(rows) > 20
    for module, names in rows:
        assert set(re.findall(r"\w+", names)) <= set(vars(importlib.import_module(module))), module
    [example] = blocks("python.md", "python")
    example = example.replace('"train.steps=3"', f'"train.steps=1", "validation.every=0", "data.path={text}"')
    assert run_ranks(1, run_python, tmp_path, example) == ["TnlForCausalLM"]


def test_the_readmes_speeds_are_the_stored_ones():
    points = json.loads((RESULTS / "tgs.json").read_text())["points"]
    stored = {(point["model"], point["length"]): f"{round(point['tgs'], -2):,.0f}" for point in points}
    rows = re.findall(r"^\| ([\d.]+)B(, FP8)? \|(.*)\|$", PAGES["README.md"], re.MULTILINE)
    assert len(rows) == 6
    for size, fp8, cells in rows:
        models = [name + ("+fp8" if fp8 else "") for name in (f"tnl_{size}b", f"llama_{size}b", f"llama_{size}b+cudnn")]
        expected = [stored.get((model, length), "") for model in models for length in (1024, 94208)]
        assert [cell.strip() for cell in cells.split("|")] == expected


def family_rows(page):
    """Returns each family's two speeds, loss and recall, from a page's table of families."""
    rows = re.findall(r"^\|.*?`([a-z\d_]+?)(?:_\*)?` \|(.*%) \|$", PAGES[page], re.MULTILINE)
    return {family: [cell.strip() for cell in cells.split("|")[-4:]] for family, cells in rows}


def test_every_family_is_listed_with_its_stored_speeds_and_the_readme_agrees():
    points = json.loads((RESULTS / "tgs_families.json").read_text())["points"]
    stored = {(point["model"], point["length"]): f"{round(point['tgs'], -2):,.0f}" for point in points}
    listed, picked = family_rows("models.md"), family_rows("README.md")
    assert set(listed) == {path.stem for path in ROOT.glob("configs/model/family/*.yaml")}
    for family, cells in listed.items():
        assert cells[:2] == [stored[f"{family}_0.4b", length] for length in (2048, 32768)], family
    assert picked and picked == {family: listed[family] for family in picked}


def test_the_readmes_losses_and_recalls_are_the_stored_ones():
    def runs(*files):
        return [run for file in files for run in json.loads((RESULTS / file).read_text())["runs"]]

    losses = {
        (run["label"].split()[0], f"{run['curve'][-1]['least']:.2f}")
        for run in runs("quality_code.json", "quality_families.json")
    }
    recalls = {run["label"]: f"{run['accuracy']:.1%}" for run in runs("recall.json")}
    for family, (*_, loss, recall) in family_rows("README.md").items():
        assert (f"{family}_50m", loss) in losses
        assert recall == recalls[f"{family}_tiny"]


def test_the_pretraining_runs_scores_and_samples_are_the_stored_ones():
    run, page = json.loads((RESULTS / "pretrain.json").read_text()), PAGES["pretraining.md"]
    [whole], (near, far) = run["perplexity"], run["context"]
    losses = [whole["loss"], whole["bits_per_byte"], near["loss"], far["loss"], far["gain"]]
    assert re.findall(r"\| (\d\.\d+) \|$", page, re.MULTILINE) == [f"{loss:.3f}" for loss in losses]
    shares = [
        f"{mean(cell['accuracy'] for cell in run[wording] if cell['length'] == length):.0%}"
        for wording in ("needle", "unseen_needle")
        for length in (4096, 32768, 94208)
    ]
    assert re.findall(r"\| (\d+%)", page) == shares
    stored = [run["sample"], *(sample["prompt"] + sample["completion"] for sample in run["greedy"])]
    shown = blocks("pretraining.md", "text")
    assert shown and all(any(text.startswith(sample) for text in stored) for sample in shown)


def test_the_readme_lists_every_page_and_some_page_cites_every_result():
    assert len(PAGES) == len(PATHS), "two pages have one name"
    assert [path for path in PATHS[1:] if f"({path.relative_to(ROOT)})" not in PAGES["README.md"]] == []
    cited = {Path(target).name for target in re.findall(r"\]\(([^)#]+)", "".join(PAGES.values()))}
    assert {path.name for path in RESULTS.iterdir()} <= cited


def test_every_file_that_the_architecture_page_names_exists():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"])
    folders = [ROOT / folder for folder in ("", "training", "kernels", "model", "data", "configs")]
    assert len(names) > 50
    assert [name for name in names if not any((folder / name).exists() for folder in folders)] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PATHS:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), f"{page}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page}: {target}#{anchor}"


def test_the_engines_example_runs(tmp_path, monkeypatch, capsys):
    shutil.copytree(exported().folder, tmp_path / "exports/mine")
    capsys.readouterr()  # The shared export's training prints, if this test is the first to need it.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(random, "Random", lambda _seed, seeded=random.Random: seeded("1"))  # as with seed=1
    names = {}
    exec(next(iter(blocks("generation.md", "python"))), names)
    model, tokenizer = load_remote(exported().folder), names["tokenizer"]

    def greedy_line(question):
        ids = torch.tensor([tokenizer.encode("A whole book. " * 100 + question)])
        new = model.generate(ids, max_new_tokens=20)[0, ids.shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True).partition("\n")[0] + "\n"

    [sample] = names["engine"].generate(["It was"], names["Sampling"](20, temperature=0.8, seed=1))
    assert sample.text and capsys.readouterr().out == sample.text + greedy_line(" Who?") + greedy_line(" Why?")
