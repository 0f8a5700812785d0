import gc
import os

import pytest
import torch

os.environ["WANDB_MODE"] = "offline"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in several processes at once
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    gc.freeze()  # the libraries are imported by now, and each full collection would search them
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TNL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    from runs import write_text

    return write_text(tmp_path_factory.mktemp("text") / "text.jsonl")
