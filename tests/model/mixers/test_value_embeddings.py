"""Value embeddings. The family `values` also passes the tests of every mixer."""

import pytest
import torch
from families import MODELS

from tnl.configs.load import compose
from tnl.model.convert.native import native_architecture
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


@pytest.mark.parametrize("only_body", [False, True])
@torch.no_grad()
def test_the_tables_grow_with_the_vocabulary_and_are_saved_so(tmp_path, only_body):
    model, ids, new = small_model(*MODELS["values"]), torch.randint(384, (1, 9)), torch.tensor([[391, 3]])
    model = model.model if only_body else model
    before, weights = model.base_model(ids)[0], set(model.parameters())
    model.resize_token_embeddings()
    assert set(model.parameters()) == weights
    model.resize_token_embeddings(390, pad_to_multiple_of=8)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(loaded.base_model(ids)[0], before)
    assert torch.equal(loaded(new)[0], model(new)[0])


def test_the_tables_are_not_active_parameters():
    plain, model = small_model(*ONE_LAYER), small_model(*ONE_LAYER, "model.value_embeddings=true")
    assert model.active_parameters() == plain.num_parameters() < model.num_parameters()


def test_the_key_is_no_obstacle_to_a_native_export_where_no_layer_reads_it():
    architecture = compose(["model=kda_hybrid_tiny", "model.value_embeddings=true"]).model
    assert native_architecture(architecture, max_length=256).mixers == architecture.mixers
