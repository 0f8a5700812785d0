import json

import pytest
from transformers import AutoTokenizer

from tnl.scripts import bench


def test_both_sides_tokenise_the_same_text_and_only_the_report_is_left(write_jsonl, bpe_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")  # the benchmark sets both, and this has them restored
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    texts, out = json.__doc__.split("\n\n"), tmp_path / "out"
    source = write_jsonl([*texts, None, " "])
    bench.main(
        ["data", f"source={source}", f"tokenizer={bpe_folder}", f"out={out}", "workers=2", "scale=3", "seconds=0"]
    )

    results, table = json.loads((out / "data.json").read_text()), (out / "data.md").read_text()
    tokens = sum(map(len, AutoTokenizer.from_pretrained(bpe_folder)(texts)["input_ids"]))
    assert [results[run]["tokens"] for run in ("bare", "source", "scaled")] == [tokens, tokens, 3 * tokens]
    assert [run["tokens"] for run in results["loader"].values()] == [8 * 2048] * 2
    cells = next(line for line in table.splitlines() if "3 times as much" in line).split(" | ")
    share = 300 * results["bare"]["seconds"] / results["scaled"]["seconds"]
    assert int(cells[4].removesuffix("%")) == pytest.approx(share, abs=0.51)
    assert sorted(path.name for path in out.iterdir()) == ["data.json", "data.md"]
    assert str(tmp_path.parent) not in json.dumps(results)
