import gc
import importlib.util
import json
import math
import os
import sys
import tempfile
import zlib

import pytest

gc.disable()  # until the tests are collected: importing the libraries makes millions of objects, and little garbage
import torch  # noqa: E402

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes would compile tnl again
sys.dont_write_bytecode = False
os.fsync = os.fstat  # No test cuts the power, and waiting for the disk would add up.
os.environ["WANDB_MODE"] = "offline"
MODULES = tempfile.TemporaryDirectory()  # where transformers copies the code of exports
os.environ["HF_MODULES_CACHE"] = MODULES.name
importlib.import_module("composing").speed_up()
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in several processes at once
    torch.set_num_threads(1)
    gc.set_threshold(20_000)
    if importlib.util.find_spec("triton"):
        importlib.import_module("interpreter").speed_up()


def pytest_collection_finish():
    gc.freeze()  # the libraries are imported by now, and each full collection would search them
    gc.enable()


def _sampled_sweeps(items):
    """Returns the cases of each test that is marked `sampled`, without those that are slow or need a GPU."""
    sweeps = {}
    for item in items:
        if item.get_closest_marker("sampled") and not any(map(item.get_closest_marker, ("slow", "gpu"))):
            sweeps.setdefault(item.nodeid.partition("[")[0], []).append(item)
    return sweeps.values()


def pytest_collection_modifyitems(items):
    # A worker that runs out of tests takes the last ones of another, and makes their module's fixtures again. Those of
    # training are the costliest, so they come first.
    items.sort(key=lambda item: not item.nodeid.startswith("tests/training/"))
    for cases in _sampled_sweeps(items):
        [every] = cases[0].get_closest_marker("sampled").args
        # Sorting by a hash keeps the sample from following one parameter of a grid.
        for item in sorted(cases, key=lambda item: zlib.crc32(item.name.encode()))[math.ceil(len(cases) / every) :]:
            item.add_marker(pytest.mark.slow)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        elif item.get_closest_marker("slow") and not (torch.cuda.is_available() or os.environ.get("TNL_TEST_SLOW")):
            item.add_marker(pytest.mark.skip(reason="slow: `make test-all` runs it"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TNL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_launcher():
    """A run in this process sets LOCAL_RANK, which other libraries would take for a launcher's."""
    yield
    os.environ.pop("LOCAL_RANK", None)


@pytest.fixture(autouse=True)
def shared_card():
    """Gives back what a large test took of a GPU's memory, which the other workers' tests need too."""
    yield
    if torch.cuda.memory_reserved() > 2**31:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    from runs import write_text

    return write_text(tmp_path_factory.mktemp("text") / "text.jsonl")


@pytest.fixture
def write_jsonl(tmp_path):
    def write(texts, name="texts.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return str(path)

    return write


@pytest.fixture(scope="session")
def bpe_folder(tmp_path_factory):
    """A small tokenizer of GPT-2's kind, saved with truncation and padding on, as some published ones are."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([json.__doc__], 400, special_tokens=["</s>", "<pad>"], show_progress=False)
    backend = Tokenizer.from_str(trained.to_str())
    backend.enable_truncation(8)
    backend.enable_padding(pad_id=1, pad_token="<pad>")
    folder = tmp_path_factory.mktemp("bpe")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>").save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def chat_tokenizer(tmp_path_factory):
    from chats import write_chat_tokenizer

    return write_chat_tokenizer(tmp_path_factory.mktemp("chat_tokenizer"))


@pytest.fixture
def foreign_models_on_a_cpu():
    from transformers import GraniteMoeHybridForCausalLM, Qwen3_5ForCausalLM

    from tnl.model.convert.their_kernels import without_gpu_kernels

    with without_gpu_kernels(Qwen3_5ForCausalLM), without_gpu_kernels(GraniteMoeHybridForCausalLM):
        yield


@pytest.fixture
def nan_in_fresh_memory(monkeypatch):
    """Fills what `new_empty` gives with NaN or -1, so that a read of what no kernel wrote shows."""

    def new_empty(x, *shape, **options):
        fresh = x.new_zeros(*shape, **options)
        return fresh.fill_(torch.nan if fresh.is_floating_point() else -1)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
