import json
import random
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from exports import exported

from tnl.common.errors import ConfigError
from tnl.data.sampling.retrieval import WORDINGS
from tnl.data.tokenizer import load_tokenizer
from tnl.eval.options import IN_REAL_TEXT, RULER_TASKS
from tnl.eval.scoring import needle, ruler
from tnl.eval.scoring.ruler_tasks import TASKS
from tnl.scripts.eval import main

MODEL = SimpleNamespace(config=SimpleNamespace(model_type="tnl"))
ESSAY = " ".join(random.Random(0).choices(["an essay", "of words", "ends.", "here\n"], k=4000))
HAYSTACK = np.frombuffer(ESSAY.encode(), np.uint8)
ANSWERS = {"niah_multivalue": 4, "niah_multiquery": 4, "vt": 5, "cwe": 10, "fwe": 3}


def solve(prompt):
    """Answers a prompt from its text alone."""
    if "special magic" in prompt:
        keys = re.split(", and |, ", re.findall(r"for (.*?) mentioned", prompt)[-1])
        return [value for key, value in re.findall(r"for (\S+) is: (\S+)\.", prompt) if key in keys]
    if "VAR" in prompt:
        known = re.findall(r"the value (\d+)", prompt)[-1:]
        for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", prompt.rpartition("Memorize")[2]):
            known += [name] * (source in known)
        return known[1:]
    is_list = "numbered list" in prompt
    text = prompt.rpartition("most often.\n" if is_list else "coded words. ")[2].partition("\n")[0]
    ranked, count = Counter(re.findall("[a-z]+", text)).most_common(), 10 if is_list else 3
    assert ranked[count - 1][1] > ranked[count][1]
    return [word for word, _ in ranked[:count]]


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer("bytes")


@pytest.mark.parametrize("name", RULER_TASKS)
def test_a_prompt_nearly_fills_its_length_and_determines_its_answers(tokenizer, name):
    tasks = ruler.Ruler(MODEL, tokenizer, [name], [2500, 12_000], HAYSTACK)
    found = set()
    for length in (2500, 12_000):
        for seed in "ab":
            ids, answers = tasks.problem(name, length, seed)
            prompt = bytes(ids).decode()
            assert 0.99 * length - 130 < len(ids) + TASKS[name].new_tokens <= length  # A line has up to 130 tokens.
            assert sorted(solve(prompt)) == sorted(answers)
            assert len(set(answers)) == ANSWERS.get(name, 1)
            assert ("an essay" in prompt) == (name in IN_REAL_TEXT)
            found.add(tuple(answers))
    assert len(found) > 1


def test_the_score_is_the_share_of_the_answers_that_the_model_writes(tokenizer, monkeypatch):
    def run(prompts):  # This model writes only its first two answers, in lower case.
        return (SimpleNamespace(text=" ".join(solve(bytes(ids).decode())[:2]).lower()) for ids in prompts)

    monkeypatch.setattr(ruler, "generator_for", lambda *_: SimpleNamespace(job=lambda ids, _: ids, run=run))
    [cells] = ruler.Ruler(MODEL, tokenizer, list(TASKS), [2500], HAYSTACK).scores(trials=2, seed=0, batch_size=1)
    expected = {name: min(1, 2 / ANSWERS.get(name, 1)) for name in RULER_TASKS}
    assert {cell["task"]: cell["score"] for cell in cells} == pytest.approx(expected)


def test_training_has_the_needles_wording_but_no_word_of_the_unseen_one():
    assert needle.QUESTION.format(name="{key}") + " {value}.\n" in WORDINGS
    assert set(re.findall(r"\w+", needle.UNSEEN_QUESTION.lower())).isdisjoint(re.findall(r"\w+", str(WORDINGS).lower()))


@pytest.mark.slow
def test_the_command_reports_ruler_and_both_wordings_of_the_needle(tmp_path, capsys):
    (tmp_path / "essay.txt").write_text(ESSAY)
    words = [f"model={exported().folder}", f"out={tmp_path}", "trials=1", "depths=[0]", "device=cpu", "overwrite=true"]
    haystack = f"haystack={tmp_path / 'essay.txt'}"
    main([*words, haystack, "ruler=[1024]", "ruler_tasks=[fwe]", "needle=[200]", "unseen_needle=[200]"])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["ruler"] == [{"task": "fwe", "length": 1024, "trials": 1, "score": 0}]
    assert results["needle"][0]["loss"] != results["unseen_needle"][0]["loss"]
    assert re.search(r"Unseen needle.*\| RULER task \| 1K \|.*\| Mean \| 0.0% \|", capsys.readouterr().out, re.DOTALL)

    for mistake, fix in (
        (["ruler=[1024]"], "haystack=FILE, or pick ruler_tasks"),
        (["ruler=[300]", "ruler_tasks=[vt]"], "Raise that length"),
        (["ruler=[1024]", "ruler_tasks=[qa_1]"], "must be one of niah_single_1"),
    ):
        with pytest.raises(ConfigError, match=fix):
            main([*words, *mistake])
