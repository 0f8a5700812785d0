import shutil

import pytest
import torch
from exports import exported
from safetensors.torch import load_file, save_file

from tnl.common.errors import RunError
from tnl.data.tokenizer import load_tokenizer
from tnl.scripts import eval, generate

USES = {
    "perplexity": lambda model, out: eval.main([model, out, f"data={exported().text}", "limit=1"]),
    "passkey": lambda model, out: eval.main([model, out, "passkey=200", "depths=0", "trials=1"]),
    "sampling": lambda model, _: generate.main([model, "prompt=state", "max_new_tokens=2"]),
    "greedy": lambda model, _: generate.main([model, "prompt=state", "max_new_tokens=2", "temperature=0"]),
}


@pytest.fixture
def folder(tmp_path):
    """An export with 384 embeddings, of which its tokenizer uses 257."""
    return shutil.copytree(exported().folder, tmp_path / "model")


@pytest.mark.parametrize("use", USES)
def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(folder, tmp_path, use):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens([*(f"<{index}>" for index in range(127)), "e" * 2, "state"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(RunError, match=r"tokenizer.*384"):
        USES[use](f"model={folder}", f"out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_a_special_token_that_the_model_lacks_is_refused_only_where_it_is_used(folder, capsys):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens([f"<{index}>" for index in range(128)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    generate.main([f"model={folder}", "prompt=state", "max_new_tokens=1"])
    assert capsys.readouterr().out.startswith("state")
    with pytest.raises(RunError, match=r"tokenizer.*<127>.*384"):
        generate.main([f"model={folder}", "prompt=<127>", "max_new_tokens=1"])


@pytest.mark.parametrize("use", USES)
def test_a_model_that_gives_nan_gets_no_score_and_writes_no_text(folder, tmp_path, use):
    for file in folder.glob("*.safetensors"):
        save_file({name: x * torch.nan for name, x in load_file(file).items()}, file, {"format": "pt"})
    with pytest.raises(RunError, match="not finite"):
        USES[use](f"model={folder}", f"out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()
