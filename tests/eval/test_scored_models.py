import json

import pytest

from tnl.common.errors import RunError
from tnl.scripts.compare import main


def write_scores(folder, *losses, **fields):
    buckets = [{"first": 2**n // 2 + 1, "last": 2**n, "tokens": 9, "loss": loss} for n, loss in enumerate(losses)]
    folder.mkdir()
    score = {"data": "code", "tokens": 9, "bytes": 9, "by_position": buckets} | fields
    (folder / "results.json").write_text(json.dumps({"perplexity": [score]}))


def test_the_scores_of_several_models_share_a_table_and_a_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scores(tmp_path / "short", 5.0, 4.0)
    write_scores(tmp_path / "long", 5.5, 4.5, 3.0)
    main(["short", "long"])
    header, _, *rows = (tmp_path / "comparison" / "compare.md").read_text().splitlines()
    assert header.endswith("| short | long |")
    assert rows == ["| 1 | 5.0000 | 5.5000 |", "| 2 | 4.0000 | 4.5000 |", "| 3 |  | 3.0000 |"]
    assert (tmp_path / "comparison" / "compare.png").exists()

    with pytest.raises(RunError, match="not both"):
        main(["short", "comparison"])
    write_scores(tmp_path / "empty")
    with pytest.raises(RunError, match=r"empty/results\.json is damaged"):
        main(["short", "empty"])


@pytest.mark.parametrize(("ours", "theirs"), [({"tokenizer": "a"}, {"tokenizer": "b"}), ({"tokens": 9}, {"tokens": 4})])
def test_losses_under_different_tokenizers_are_refused(tmp_path, monkeypatch, ours, theirs):
    """Results from before the tokenizer was recorded show it by their count of tokens for the same bytes."""
    monkeypatch.chdir(tmp_path)
    write_scores(tmp_path / "ours", 5.0, **ours)
    write_scores(tmp_path / "theirs", 5.0, **theirs)
    with pytest.raises(RunError, match=r"different tokenizers.*bits per byte"):
        main(["ours", "theirs"])
