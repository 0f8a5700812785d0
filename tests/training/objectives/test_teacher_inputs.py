"""The token that opens a teacher's documents."""

import pytest
import torch
from ranks import run_ranks
from runs import small_config, train
from transformers_models import save_tokenizer_with_bos, save_transformer

from tnl.configs.schema import Data
from tnl.conversion.text import sample
from tnl.data.sampling.stream import Batch
from tnl.model.layout import lay_out
from tnl.training.huggingface.export import export
from tnl.training.huggingface.stored_model import StoredModel
from tnl.training.objectives.teacher_inputs import TeacherInputs
from tnl.training.planning.plan import resolve
from tnl.training.step.slices import cut
from tnl.training.world import World

EOS, BOS = 256, 257
ROW = [5, EOS, 6, 7, BOS, 8, EOS, 9]  # the end of a document, a whole one, and a conversation of two turns
STARTS = [0, 1, 4, 8]


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    save_transformer(folder, "mistral", save_tokenizer_with_bos(folder))
    return StoredModel(str(folder), "model")


def read_by(teacher, row=ROW, starts=STARTS):
    ids = torch.tensor([row])
    layout, _ = lay_out(ids, None, starts and torch.tensor(starts, dtype=torch.int32), offsets=None)
    found = TeacherInputs(teacher, Data(reset_documents=bool(starts)))(ids, layout)
    assert ids[0].tolist() == row
    return found[0].tolist()


def test_bos_opens_a_document_and_end_of_text_still_closes_a_turn(mistral):
    assert read_by(mistral) == [5, BOS, 6, 7, BOS, 8, EOS, 9]


@pytest.mark.parametrize("column", range(1, len(ROW)))
def test_a_row_may_be_split_between_ranks_at_any_token(mistral, column):
    ids = torch.tensor([ROW])
    batch, translate = Batch(ids, ids, torch.tensor(STARTS)), TeacherInputs(mistral, Data())
    parts = [cut(batch, *columns, True, ids.device) for columns in ((0, column), (column, len(ROW)))]
    assert torch.cat([translate(x.input_ids, x.layout)[0] for x in parts]).tolist() == read_by(mistral)


def test_bos_opens_each_document_of_a_row_that_is_one_sequence(mistral):
    assert read_by(mistral, [EOS, 5, EOS, 6], starts=None) == [BOS, 5, BOS, 6]


def test_a_teacher_whose_tokenizer_adds_nothing_reads_the_batch_unchanged(tmp_path, chat_tokenizer):
    save_transformer(tmp_path, "qwen3", str(chat_tokenizer))
    assert read_by(StoredModel(str(tmp_path), "model")) == ROW


@pytest.mark.slow
def test_a_run_and_its_exports_read_the_end_of_text_that_they_trained_with(tmp_path, text, mistral):
    keys = ["model=llama_tiny", f"data.tokenizer={mistral.tokenizer}", "train.steps=1"]
    run_ranks(1, train, text, tmp_path / "run", *keys)
    for format in ("tnl", "native"):
        export(tmp_path / "run", tmp_path / format, format=format)
    for name in ("run", "tnl", "native"):
        assert read_by(StoredModel(str(tmp_path / name), "model")) == ROW


def test_a_conversion_copies_and_chooses_layers_on_text_with_bos(text, mistral):
    config = resolve(small_config(text, "unused", "train.seq_len=96"), World(0, 1, torch.device("cpu")))
    batch = sample(config, mistral)
    follows_end = batch.labels.flatten()[:-1] == EOS
    assert follows_end.any() and torch.equal(batch.input_ids.flatten()[1:] == BOS, follows_end)
