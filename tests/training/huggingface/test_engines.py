"""What a native export holds for other engines, checked without them. `tests/engines` runs the engines."""

import json
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from tnl.configs.load import compose
from tnl.data.sentencepiece_model import read_sentencepiece
from tnl.data.tokenizer import PROBE, load_tokenizer
from tnl.training.huggingface.engines import adapt_to_engines
from tnl.training.reporting.summary import native_export

SENTENCEPIECE = Path(__file__).parents[2] / "data/sentencepiece/tokenizer.model"


def adapted(tokenizer, folder):
    (folder / "config.json").write_text("{}")
    tokenizer.save_pretrained(folder)
    adapt_to_engines(folder)
    return folder / "tokenizer.model"


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_the_sentencepiece_model_gives_the_tokenizers_ids(tmp_path, kind):
    is_bytes = kind == "bytes"
    tokenizer = load_tokenizer(kind) if is_bytes else None
    tokenizer = tokenizer or PreTrainedTokenizerFast(
        tokenizer_object=read_sentencepiece(SENTENCEPIECE), eos_token="</s>"
    )
    written = read_sentencepiece(adapted(tokenizer, tmp_path))
    text = PROBE + json.__doc__
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert written.encode(text).ids == ids == load_tokenizer(str(tmp_path)).encode(text)
    assert is_bytes or len(ids) < len(text)


def test_a_tokenizer_of_gpt2s_kind_gets_no_sentencepiece_model(bpe_folder, tmp_path):
    assert not adapted(load_tokenizer(bpe_folder), tmp_path).exists()


@pytest.mark.parametrize(
    ("overrides", "line"),
    [
        ("model=ling_1b", "format=native saves it as Ling 2.6"),
        ("model=llama_tiny", "format=native saves it as LLaMA"),
        ("model=delta_hybrid_tiny model.window=512", "format=native saves it as Qwen3.5, up to max_length=512"),
        ("model=tnl_1b", "only with its own code, as it cannot be saved as Ling 2.6: model.lrpe_layers must be []"),
    ],
)
def test_the_summary_says_whether_the_model_exports_natively(overrides, line):
    assert native_export(compose(overrides.split())) == line
