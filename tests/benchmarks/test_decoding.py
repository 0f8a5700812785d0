import json
import time

import pytest
import torch
from helpers import small_model

from tnl.benchmarks.decoding import measure as decoding
from tnl.inference.device.decoder import Decoder
from tnl.scripts.bench import main


def test_only_llamas_state_grows_with_the_prompt_and_the_floor_counts_it(tmp_path):
    main(
        ["decoding", f"out={tmp_path}", "models=[tnl_tiny,llama_tiny]", "lengths=[16,64]", "batches=[1,3]", "tokens=3"]
    )
    results = json.loads((tmp_path / "decoding.json").read_text())
    state, per_token = 4 * 4 * (64 + 3 * 32) * 32, 4 * 2 * 128 * getattr(torch, results["dtype"]).itemsize
    alone, three = results["points"][::2], results["points"][1::2]
    assert [point["cache_bytes"] for point in alone] == [state, state, 16 * per_token, 64 * per_token]
    more = [(b["floor_ms"] - a["floor_ms"]) / 1000 * results["bytes_per_second"] / 2 for a, b in zip(alone, three)]
    assert more == pytest.approx([2 * state, 2 * state, 16 * per_token, 64 * per_token])
    assert "| llama_tiny | 64 | 3 |" in (tmp_path / "decoding.md").read_text()


def test_a_time_is_that_of_one_step_and_leaves_out_the_warm_up(monkeypatch):
    model, now = small_model(), [0.0]
    state = decoding.read_random_prompt(model, 5)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    model.model.embed_tokens.register_forward_hook(lambda *_: now.insert(0, now[0] + (0.25 if now[1:] else 9)))
    assert decoding.ms_per_token(Decoder(model, 2, 99), state, tokens=24) == [250] * 3


def test_a_batch_that_does_not_fit_is_marked(tmp_path, monkeypatch):
    def decoder(model, rows, capacity):
        if rows > 1:
            raise torch.OutOfMemoryError
        return Decoder(model, rows, capacity)

    monkeypatch.setattr(decoding, "Decoder", decoder)
    main(["decoding", f"out={tmp_path}", "models=[llama_tiny]", "lengths=[4]", "batches=[1,2]", "tokens=2"])
    assert "| 4 | 2 | out of memory |" in (tmp_path / "decoding.md").read_text()


@pytest.mark.slow
def test_the_server_is_measured_from_another_process(tmp_path):
    pytest.importorskip("starlette")
    main(["serving", f"out={tmp_path}", "preset=tnl_tiny", "clients=3", "tokens=4", "document=20000"])
    results = json.loads((tmp_path / "serving.json").read_text())
    first, second = results["first_token_seconds"]
    assert second < first
    assert 0 < min(results["served_repeats"]) < results["served_tokens_per_second"] < max(results["served_repeats"])


@pytest.mark.parametrize(("mixer", "reads"), [("mla", 1), ("sparse", 0.5)])
def test_the_floor_counts_no_cache_as_rewritten(mixer, reads):
    model = small_model("model=llama_tiny", f"model.mixers=[{mixer}]")
    state = decoding.read_random_prompt(model, 16)
    one, two = (decoding._least_bytes(model, state, rows) for rows in (1, 2))
    assert two - one == reads * (state.nbytes - state.ids.nbytes) > 0
