import json
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("run_vllm.py")
FP32 = {"dtype": "float32"}, 1e-4
FP16 = {"dtype": "float16"}, 3e-2  # vLLM's kernels of the delta rule refuse fp32.
OPTIONS = {
    "tnl": FP32,
    "ling": FP32,
    "delta": FP16,
    "delta_hybrid": FP16,
    "mamba2": FP32,
    "llama": FP32,
}


@pytest.mark.parametrize("name", OPTIONS)
def test_vllm_gives_our_greedy_tokens(engines, trained, tmp_path, name):
    options, tolerance = OPTIONS[name]
    job, result = tmp_path / "job.json", tmp_path / "result.json"

    def generate(prompts, tokens):
        job.write_text(json.dumps({"prompts": prompts, "tokens": tokens, "options": options}))
        subprocess.run([engines / "python/bin/python", SCRIPT, trained(name).folder, job, result], check=True)
        return json.loads(result.read_text())

    trained(name).check(generate, tolerance)
