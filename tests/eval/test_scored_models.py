import json

import pytest

from tnl.common.errors import RunError
from tnl.scripts.compare import main


def write_scores(folder, *losses, others=None, **fields):
    buckets = [{"first": 2**n // 2 + 1, "last": 2**n, "tokens": 9, "loss": loss} for n, loss in enumerate(losses)]
    folder.mkdir()
    score = {"data": "code", "tokens": 9, "bytes": 9, "bits_per_byte": sum(losses), "by_position": buckets} | fields
    (folder / "results.json").write_text(json.dumps({"perplexity": [score]} | (others or {})))


def test_the_scores_of_several_models_share_a_table_and_a_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scores(tmp_path / "short", 5.0, 4.0)
    write_scores(tmp_path / "long", 5.5, 4.5, 3.0)
    main(["short", "long"])
    header, _, *rows = (tmp_path / "comparison" / "compare.md").read_text().splitlines()[4:]
    assert header.endswith("| short | long |")
    assert rows == ["| 1 | 5.0000 | 5.5000 |", "| 2 | 4.0000 | 4.5000 |", "| 3 |  | 3.0000 |"]
    assert (tmp_path / "comparison" / "compare.png").exists()

    with pytest.raises(RunError, match="not both"):
        main(["short", "comparison"])
    write_scores(tmp_path / "empty")
    with pytest.raises(RunError, match=r"empty/results\.json is damaged"):
        main(["short", "empty"])


@pytest.mark.parametrize(("ours", "theirs"), [({"tokenizer": "a"}, {"tokenizer": "b"}), ({"tokens": 9}, {"tokens": 4})])
def test_different_tokenizers_are_compared_by_bits_per_byte_alone(tmp_path, monkeypatch, ours, theirs):
    """Results from before the tokenizer was recorded show it by their count of tokens for the same bytes."""
    monkeypatch.chdir(tmp_path)
    write_scores(tmp_path / "ours", 5.0, **ours)
    write_scores(tmp_path / "theirs", 5.0, **theirs)
    main(["ours"])
    main(["ours", "theirs"])
    _, _, row, _, note = (tmp_path / "comparison/compare.md").read_text().splitlines()
    assert row == "| code/bits_per_byte, of 9 bytes | 5.0000 | 5.0000 |" and "different tokenizers" in note
    assert not (tmp_path / "comparison/compare.png").exists()


def test_task_scores_share_a_row_only_if_they_are_of_the_same_items_and_shots(tmp_path, monkeypatch):
    def task(name, score, items=100, shots=0):
        return {"task": name, "shots": shots, "items": items, "metrics": {"acc": score, "acc_stderr": 0.1}}

    monkeypatch.chdir(tmp_path)
    needles = [{"length": 1024, "depth": depth, "accuracy": depth} for depth in (0, 1)]
    write_scores(
        tmp_path / "a", others={"perplexity": [], "tasks": [task("x", 0.5), task("y", 0.6)], "needle": needles}
    )
    write_scores(
        tmp_path / "b", others={"perplexity": [], "tasks": [task("x", 1), task("y", 0.7, 50), task("y", 0, shots=5)]}
    )
    main(["a", "b"])
    assert (tmp_path / "comparison/compare.md").read_text().splitlines()[2:] == [
        "| x/acc, of 100 items | 0.5000 | 1.0000 |",
        "| y/acc, of 100 items | 0.6000 |  |",
        "| needle at 1K | 0.5000 |  |",
        "| y/acc, of 50 items |  | 0.7000 |",
        "| y-5shot/acc, of 100 items |  | 0.0000 |",
    ]
