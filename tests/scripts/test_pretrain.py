"""`scripts/pretrain.sh` goes from raw text to a scored export, and continues after a kill."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from runs import column

SCRIPT = Path(__file__).parents[2] / "scripts" / "pretrain.sh"
TINY = [
    "model=sparse_tiny", "train.precision=auto", "train.steps=30", "train.seq_len=256", "train.batch_size=2",
    "train.length_mix=[[0,128,1],[0.7,128,0.5]]", "validation.tokens=1024", "checkpoint.every=5", "wandb.mode=disabled",
]  # fmt: skip


@pytest.mark.slow
def test_the_script_continues_after_a_kill_and_ends_with_scores(tmp_path):
    out = tmp_path / "Ada's model, v1"
    sources = [path.read_text() for path in Path(json.__file__).parents[1].glob("email/*.py")]
    (tmp_path / "code.jsonl").write_text("".join(json.dumps({"source": text}) + "\n" for text in sources))
    command = [SCRIPT, tmp_path / "code.jsonl", out, "data.text_column=source", *TINY]
    sizes = {"VOCABULARY": "512", "LENGTHS": "[256]", "CONTEXT": "[16-32,64-128]"}
    environment = os.environ | sizes | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with subprocess.Popen(command, env=environment, start_new_session=True) as first:
        while not list(out.glob("run/checkpoints/step_*5")):
            assert first.poll() is None
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGKILL)
    subprocess.run(command, env=environment, check=True)

    starts = [json.loads(line) for line in (out / "run/starts.jsonl").read_text().splitlines()]
    assert len(starts) == 2 and starts[1]["step"] >= 5 and starts[1]["command"][-len(TINY) :] == TINY
    assert column(out / "run", "step") == list(range(1, 31))
    parts = ("scores", "needles", "context")
    scores, needles, context = (json.loads((out / name / "results.json").read_text()) for name in parts)
    assert scores["perplexity"][0]["loss"] < column(out / "run", "loss")[0] and needles["needle"] and context["context"]
    assert (out / "sample.txt").read_text().startswith("The") and (out / "curves/compare.png").exists()
