import json
import subprocess
from pathlib import Path

import pytest

from tnl.artifacts.export.weights import read_config
from tnl.model.convert.native import of_config

SCRIPT = Path(__file__).with_name("run_vllm.py")
TOLERANCES = {"float32": 1e-4, "float16": 3e-2}
# vLLM's kernels of the delta rule and of latent attention refuse fp32.
DTYPES = dict.fromkeys(["tnl", "ling", "mamba2"], "float32")
DTYPES |= dict.fromkeys(["ling_hybrid", "delta_hybrid", "kda_hybrid"], "float16")


@pytest.mark.parametrize("name", DTYPES)
def test_vllm_gives_our_greedy_tokens_with_the_options_of_the_model_card(engines, trained, tmp_path, name):
    folder, job, result = trained(name).folder, tmp_path / "job.json", tmp_path / "result.json"
    foreign = of_config(config := read_config(folder))
    options = foreign.vllm_options(config) if foreign else {}
    assert all(f"{key}={json.dumps(value)}" in (folder / "README.md").read_text() for key, value in options.items())

    def generate(prompts, tokens):
        job.write_text(json.dumps({"prompts": prompts, "tokens": tokens, "options": options | {"dtype": DTYPES[name]}}))
        subprocess.run([engines / "python/bin/python", SCRIPT, folder, job, result], check=True)
        return json.loads(result.read_text())

    trained(name).check(generate, TOLERANCES[DTYPES[name]])
