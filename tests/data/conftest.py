import itertools
import json

import pytest

from tnl.data.prepare import prepare


@pytest.fixture
def write_jsonl(tmp_path):
    def write(texts, name="texts.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return str(path)

    return write


@pytest.fixture
def make_corpus(tmp_path, write_jsonl):
    numbers = itertools.count()

    def make(texts, **options):
        number = next(numbers)
        return prepare(write_jsonl(texts, f"texts-{number}.jsonl"), tmp_path / f"corpus-{number}", **options)

    return make


@pytest.fixture
def texts_of():
    """The documents of a corpus of bytes, as strings."""
    return lambda corpus: [bytes(document[:-1].tolist()).decode() for document in corpus.documents()]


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
