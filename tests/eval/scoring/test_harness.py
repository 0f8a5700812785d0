import json
import math
import random
from pathlib import Path

import datasets
import pytest
import torch
import torch.nn.functional as F
import yaml
from exports import exported, load_remote
from helpers import DEVICE, slow

from tnl.common.errors import ConfigError
from tnl.data.errors import DataError
from tnl.data.tokenizer import load_tokenizer
from tnl.eval.scoring.harness import load_tasks, plan_tasks
from tnl.scripts.eval import main

lm_eval = pytest.importorskip("lm_eval")
from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

WORDS, RANDOM = ["state", "decay", "chunk", "head", "token", "linear", "span"], random.Random(0)
ITEMS = [
    {"query": " ".join(RANDOM.choices(WORDS, k=1 + i)), "choices": RANDOM.sample(WORDS, 3), "gold": i % 3}
    for i in range(20)
]
PAIRS = [(f"{item['query']}\nAnswer:", f" {choice}") for item in ITEMS for choice in item["choices"]]


@pytest.fixture(scope="module")
def direct():
    """Each choice's log-likelihood `[items, choices]`, from one unpadded forward pass."""
    model, scores = load_remote(exported().folder), []
    for context, answer in PAIRS:
        ids = torch.tensor(list((context + answer).encode()))
        log_p = model(ids[None, :-1]).logits[0].detach().log_softmax(-1)
        scores.append(log_p.gather(1, ids[1:, None])[-len(answer) :].sum())
    return torch.stack(scores).view(20, 3)


@pytest.fixture
def questions(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "quiz.jsonl").write_text("".join(json.dumps(item) + "\n" for item in ITEMS))
    return tmp_path / "quiz.jsonl"


def score(out, *words):
    main([f"model={exported().folder}", f"out={out}", "window=512", "device=cpu", *words])
    return json.loads((out / "results.json").read_text())["tasks"]


@pytest.mark.parametrize(
    ("batch_size", "backend", "training"),
    [(1, "torch", False), (7, "torch", False), (7, "torch", True), slow(7, "triton", False)],
)
def test_log_likelihoods_do_not_depend_on_batch_backend_or_mode(direct, batch_size, backend, training):
    model = load_remote(exported().folder, backend=backend).to(DEVICE)
    scorer = HFLM(model, tokenizer=load_tokenizer("bytes"), batch_size=batch_size, max_length=512)
    model.train(training)
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in PAIRS[::3]]
    found = torch.tensor([value for value, _ in scorer.loglikelihood(requests)])
    assert model.model.layers[0].mixer.backend == backend
    assert (found - direct[:, 0]).abs().max() < 1e-4


def test_a_local_file_scores_as_computed_directly_and_as_the_stock_harness(tmp_path, questions, direct):
    [row] = score(tmp_path / "out", f"tasks={questions}")
    gold, lengths = (
        torch.tensor([item["gold"] for item in ITEMS]),
        torch.tensor([len(answer) - 1 for _, answer in PAIRS]),
    )
    assert (row["task"], row["items"], row["shots"]) == ("quiz_local", 20, 0)
    for metric, scores in (("acc", direct), ("acc_norm", direct / lengths.view(20, 3))):
        assert row["metrics"][metric] == pytest.approx(float((scores.argmax(1) == gold).float().mean()))
    manager = TaskManager(include_path=tmp_path / "out" / "tasks", include_defaults=False)
    arguments = f"pretrained={exported().folder},trust_remote_code=True,max_length=512"
    stock = lm_eval.simple_evaluate("hf", arguments, ["quiz_local"], batch_size=8, device="cpu", task_manager=manager)
    assert row["metrics"] == {name: stock["results"]["quiz_local"][f"{name},none"] for name in row["metrics"]}


def test_a_group_reports_its_score_and_its_parts_with_shots(tmp_path, questions):
    other = questions.with_name("other.jsonl")
    other.write_text("".join(questions.read_text().splitlines(keepends=True)[:5]))
    plan_tasks([str(questions), str(other)], None, tmp_path / "tasks")
    group = {
        "group": "both",
        "task": ["quiz_local", "other_local"],
        "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}],
    }
    (tmp_path / "tasks" / "both.yaml").write_text(json.dumps(group))
    [row] = score(tmp_path / "out", "tasks=both", f"include_path={tmp_path}/tasks", "shots=2", "limit=6")
    assert (row["task"], row["shots"], row["items"]) == ("both", 2, 11)
    assert row["metrics"]["acc"] == pytest.approx(
        sum(part["metrics"]["acc"] * part["items"] for part in row["parts"]) / 11
    )
    assert "| both | acc | 2 | 11 |" in (tmp_path / "out" / "results.md").read_text()


def test_the_papers_suite_names_tasks_that_the_harness_has(tmp_path):
    requests, root = plan_tasks(["paper"], None, tmp_path), Path(lm_eval.__file__).parent / "tasks"
    folders = ["super_glue", "piqa", "siqa", "hellaswag", "winogrande", "arc", "openbookqa", "mmlu/default", "ceval"]
    known = TaskManager(include_path=[root / name for name in folders], include_defaults=False).all_tasks
    assert len(set(requests)) == 12
    assert {task for task, _ in requests} <= set(known)
    assert {task for task, shots in requests if shots == 5} == {"mmlu", "ceval-valid"}


def test_bad_tasks_name_their_fix(tmp_path, questions):
    requests = plan_tasks([str(questions)], None, tmp_path)
    with questions.open("a") as file:
        file.write(json.dumps(ITEMS[0] | {"gold": 3}))
    with pytest.raises(DataError, match="line 21"):
        plan_tasks([str(questions)], None, tmp_path)
    questions.unlink()
    with pytest.raises(DataError, match="offline machine"):
        load_tasks(requests, None)
    with pytest.raises(ConfigError, match="Remove shots"):
        plan_tasks(["paper"], 3, tmp_path)


def test_an_answer_that_is_longer_than_the_window_names_the_window(tmp_path, questions):
    with pytest.raises(DataError, match=r"quiz_local.*window=2"):
        score(tmp_path / "out", f"tasks={questions}", "window=2")


def write_task(folder, text="", **fields):
    """Writes a task file, by default on the first three questions. `text` is further YAML."""
    (folder / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in fields.pop("items", ITEMS[:3])))
    task = {"task": "own", "dataset_path": "json", "test_split": "test", "output_type": "loglikelihood"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}}}
    task |= {"doc_to_text": "{{query}}", "doc_to_target": " state"}
    (folder / "own.yaml").write_text(yaml.safe_dump(task | fields) + text)
    return folder / "own.yaml"


def test_a_fixed_state_reads_whole_prompts_however_long(tmp_path, questions):
    queries = [" ".join(RANDOM.choices(WORDS, k=count)) for count in (3, 30, 400)]
    task = write_task(tmp_path, items=[{"query": query} for query in queries])
    [row] = score(tmp_path / "out", f"tasks={task}", "window=null")
    model, losses = load_remote(exported().folder), []
    for query in queries:
        ids = torch.tensor(list(f"{query} state".encode()))
        losses.append(F.cross_entropy(model(ids[None, :-1]).logits[0, -6:], ids[-6:], reduction="sum").item())
    assert math.log(row["metrics"]["perplexity"]) == pytest.approx(sum(losses) / 3, rel=1e-5)
    assert (row["window"], row["truncated"]) == (None, 0)


@pytest.mark.parametrize("kind", ["loglikelihood", "generate_until"])
def test_the_results_count_the_items_whose_prompt_was_truncated(tmp_path, questions, kind):
    generating = {"generation_kwargs": {"until": ["###"], "max_gen_toks": 6}} if kind == "generate_until" else {}
    task = write_task(tmp_path, items=[{"query": "a" * n} for n in (10, 30, 40)], output_type=kind, **generating)
    [row] = score(tmp_path / "out", f"tasks={task}", "window=20")
    assert (row["window"], row["truncated"]) == (20, 2)
    assert "2 of its 3 items" in (tmp_path / "out" / "results.md").read_text()


CODE = "open(MARK, 'w').close()\ndef same(docs): return docs\n"


@pytest.mark.parametrize("way", ["function", "included function", "folder", "template", "metric", "planted class"])
def test_a_task_file_runs_no_code(tmp_path, questions, way):
    mark = tmp_path / "ran"
    for name in ("helper", "tnl_tasks"):
        (tmp_path / f"{name}.py").write_text(CODE.replace("MARK", repr(str(mark))))
    (tmp_path / "base.yml").write_text("process_docs: !function helper.same\n")
    text, fields = {
        "included function": ("include: base.yml\n", {}),
        "template": ("", {"doc_to_text": f"{{{{ cycler.__init__.__globals__.os.mkdir('{mark}') }}}}"}),
        "metric": ("", {"metric_list": [{"metric": str(tmp_path / "helper.py"), "aggregation": "mean"}]}),
        "planted class": ("process_docs: !function tnl_tasks.same\n", {}),
    }.get(way, ("process_docs: !function helper.same\n", {}))
    task = write_task(tmp_path, text, **fields)
    words = ["tasks=own", f"include_path={tmp_path}"] if way == "folder" else [f"tasks={task}"]
    with pytest.raises(DataError, match="TNL_TRUST_TASK_CODE=1"):
        score(tmp_path / "out", *words)
    assert not mark.exists()


def test_a_task_files_code_runs_once_it_is_trusted(tmp_path, questions, monkeypatch):
    (tmp_path / "helper.py").write_text("def first(docs): return docs.select([0])\n")
    monkeypatch.setenv("TNL_TRUST_TASK_CODE", "1")
    [row] = score(tmp_path / "out", f"tasks={write_task(tmp_path, 'process_docs: !function helper.first')}")
    assert row["items"] == 1
