"""Value embeddings. The family `values` also passes the tests of every mixer."""

import pytest
import torch
from families import MODELS

from tnl.testing.models import error, small_model

ONE_LAYER = ["model=llama_tiny", "model.num_hidden_layers=1", "model.queries_per_key=2"]


@pytest.mark.parametrize("mixer", ["softmax", "sparse"])
@torch.no_grad()
def test_a_table_of_the_first_layers_own_values_doubles_them(mixer):
    """The first layer's values depend on their token alone, so there a table can stand in for a change of weights."""
    keys = [*ONE_LAYER, f"model.mixers=[{mixer}]"]
    plain, model = small_model(*keys), small_model(*keys, "model.value_embeddings=true")
    model.load_state_dict(plain.state_dict(), strict=False)
    block, [table] = plain.model.layers[0], model.model.value_embeddings()
    to_values = block.mixer.qkv.weight[-table.embedding_dim :]
    table.weight.copy_(block.mixer_norm(plain.model.embed_tokens.weight) @ to_values.T / block.mixer.head_size**0.5)
    ids = torch.randint(384, (2, 30))
    assert error(model(ids).logits, plain(ids).logits) > 0.01
    to_values *= 2
    assert error(model(ids).logits, plain(ids).logits) < 1e-5


def test_embeddings_in_place_of_ids_are_refused():
    with pytest.raises(ValueError, match="value embeddings, which need input_ids"):
        small_model(*MODELS["values"])(inputs_embeds=torch.randn(1, 4, 64))


@torch.no_grad()
def test_the_tables_grow_with_the_vocabulary_and_are_saved_so(tmp_path):
    model, ids = small_model(*MODELS["values"]), torch.randint(384, (1, 9))
    before = model(ids).logits
    model.resize_token_embeddings(390)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert error(loaded(ids).logits[..., :384], before) < 1e-6
    assert torch.equal(loaded(torch.tensor([[389, 3]])).logits, model(torch.tensor([[389, 3]])).logits)
