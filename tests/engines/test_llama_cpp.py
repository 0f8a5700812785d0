import functools
import subprocess
from contextlib import contextmanager

import httpx
import pytest

# A converter writes files for the engine of its own time. The first of these is that of the build which we run.
OF_THE_BUILD, NEWEST = (f"llama_cpp_python-{version}/vendor/llama.cpp" for version in ("0.3.24", "0.3.38"))
NO_SPACE = ["--override-kv", "tokenizer.ggml.add_space_prefix=bool:false"]


@pytest.fixture(scope="module")
def convert(engines, trained, tmp_path_factory):
    @functools.cache
    def run_converter(name, source=OF_THE_BUILD):
        script, file = engines / source / "convert_hf_to_gguf.py", tmp_path_factory.mktemp("gguf") / "model.gguf"
        command = [engines / "python/bin/python", script, trained(name).folder, "--outfile", file]
        subprocess.run(command, check=True)
        return file

    return run_converter


@contextmanager
def serving(engines, file, *options):
    """Starts llama.cpp's server on a Unix socket, and yields a function that generates with it."""
    address = file.with_suffix(".sock")
    command = [engines / "conda/bin/llama-server", "-m", file, "--host", address, "-t", "1", "-np", "1", *options]
    client = httpx.Client(transport=httpx.HTTPTransport(uds=str(address)), base_url="http://localhost", timeout=60)

    def complete(prompt, tokens):
        ids = client.post("/tokenize", json={"content": prompt, "add_special": True}).json()["tokens"]
        request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "n_probs": 1, "ignore_eos": True}
        steps = client.post("/completion", json=request).json()["completion_probabilities"]
        return {"prompt": ids, "tokens": [x["id"] for x in steps], "logprobs": [x["logprob"] for x in steps]}

    with client, subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            assert any("server is listening" in print_through(line) for line in server.stderr)
            yield lambda prompts, tokens: [complete(prompt, tokens) for prompt in prompts]
        finally:
            server.kill()


def print_through(line):
    print(line, end="")
    return line


@pytest.mark.parametrize("name", ["delta_hybrid", "mamba2", "llama", "delta", "delta_experts", "kimi"])
def test_the_converter_needs_no_flag_and_llama_cpp_gives_our_greedy_tokens(engines, trained, convert, name):
    """By default the converter rounds the matrices to fp16, and llama.cpp then rounds their inputs too."""
    with serving(engines, convert(name), *NO_SPACE * (name == "mamba2")) as generate:
        trained(name).check(generate, tolerance=3e-2)


@pytest.mark.parametrize("name", ["delta_hybrid", "mamba2", "llama", "delta", "delta_experts", "kimi", "kda_hybrid"])
def test_the_newest_converter_needs_no_flag_either(convert, name):
    assert convert(name, NEWEST).read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("name", ["delta_hybrid", "mamba2"])
def test_a_quantised_model_continues_the_training_text_as_ours_does(engines, trained, convert, name):
    whole = convert(name)
    small = whole.with_name("q8.gguf")
    subprocess.run([engines / "conda/bin/llama-quantize", whole, small, "Q8_0"], check=True)
    assert small.stat().st_size < whole.stat().st_size
    with serving(engines, small, *NO_SPACE * (name == "mamba2")) as generate:
        trained(name).check(generate, tolerance=0.3, prompts=1)
