import pytest
import torch
from transformers_models import save_transformer


@pytest.fixture(scope="session")
def teacher(tmp_path_factory, chat_tokenizer):
    """A Qwen3 of three layers that has a chat template, a context of 128 and two stop tokens."""
    folder = tmp_path_factory.mktemp("teacher")
    torch.manual_seed(0)
    model = save_transformer(folder, "qwen3", str(chat_tokenizer), num_hidden_layers=3, max_position_embeddings=128)
    model.generation_config.eos_token_id = [model.config.eos_token_id, 7]
    model.generation_config.save_pretrained(folder)
    return folder
