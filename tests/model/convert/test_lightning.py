"""Lightning models in Ling 2.6's layout. `tests/engines` runs them in vLLM, which these tests do without."""

import json
from dataclasses import asdict, replace

import pytest
import torch
import transformers
from exports import PROBE
from helpers import error, small_model
from runs import same_weights

from tnl.artifacts.export.weights import FolderWeights, folder_architecture
from tnl.configs.load import compose
from tnl.model.configuration import TnlConfig
from tnl.model.convert.lightning import Ling26
from tnl.model.convert.links import HEAD
from tnl.model.convert.native import NotNative, native_architecture, native_weights
from tnl.model.modeling import TnlForCausalLM
from tnl.training.huggingface.conversion import as_foreign
from tnl.training.huggingface.engines import adapt_config
from tnl.training.huggingface.pretrained import read_native_export

WIDE = "model.hidden_size=128"
TNL = ["model=tnl_tiny", "model.lrpe_layers=[]"]


def as_native(model):
    architecture = model.config.architecture
    stored = {name: x for name, x in model.state_dict().items() if name != HEAD or not architecture.tie_word_embeddings}
    native = TnlForCausalLM(TnlConfig(**asdict(native_architecture(architecture, max_length=256))))
    native.load_state_dict(native_weights(architecture, stored))
    return native.eval()


def save(model, folder):
    theirs = as_foreign(model)
    theirs.generation_config = transformers.GenerationConfig()
    theirs.save_pretrained(folder, max_shard_size="200KB")
    adapt_config(folder)


@pytest.mark.parametrize(
    "overrides",
    [
        TNL,
        [*TNL, "model.norm=rms", "model.glu_activation=silu", "model.scale_embedding=false", "model.gate_rank=5"],
        ["model=ling_tiny", "model.glu_activation=none", "model.norm=simple"],
        [*TNL, "model.mixers=[linear,mla]", "model.mla_query_rank=8", "model.experts=4", "model.routed_scale=2"],
        ["model=ling_tiny", "model.mixers=[ling,mla]", "model.experts=3", "model.shared_experts=0"],
    ],
)
def test_a_lightning_model_comes_back_from_lings_layout_with_its_logits(tmp_path, overrides):
    trained = small_model(*overrides, WIDE, "model.norm_eps=0.01")  # An epsilon in the wrong place then shows.
    save(as_native(trained), tmp_path)
    assert error(read_native_export(tmp_path, torch.float32)(PROBE).logits, trained(PROBE).logits) < 1e-5


def test_the_ling_family_comes_back_bit_for_bit_and_transformers_refuses_it(tmp_path):
    trained = small_model("model=ling_tiny", WIDE).bfloat16()
    save(trained, tmp_path)
    assert same_weights(FolderWeights(tmp_path), trained.state_dict())
    assert folder_architecture(tmp_path).tie_word_embeddings
    with pytest.raises(ValueError, match=r"load this Ling 2.6 in vLLM|does not recognize this architecture"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("preset", ["ling_tiny", "ling_15b"])
def test_a_preset_is_native_as_it_is(preset):
    architecture = replace(compose([f"model={preset}"]).model, vocab_size=384)
    assert native_architecture(architecture, max_length=4096) == architecture
    assert asdict(Ling26().architecture(Ling26().config(architecture).to_dict())) == asdict(architecture)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=tnl_1b", r"as Ling 2.6: model.lrpe_layers must be \[\]\. Leave out"),
        ("model=ling_tiny model.num_attention_heads=4", "num_attention_heads must be 64 or 128"),
        ("model=ling_tiny model.decay=learned model.decay_schedule=fla", "decay must be fixed; .* must be alibi"),
        ("model=windowed_1b", "that class has no mixer softmax; that class has no model.short_conv=4"),
        ("model=ling_tiny model.mixers=[ling,linear]", "that class has no mixer linear"),
        ("model=ling_tiny model.mixers=[mla,ling] model.softmax_gate=true", "gate must be false; .* every n-th layer"),
        ("model=ling_tiny model.experts=4 model.router=softmax", "router must be sigmoid; model.shared_gate must be"),
    ],
)
def test_all_that_stands_in_the_way_is_named(overrides, message):
    with pytest.raises(NotNative, match=message):
        native_architecture(compose(overrides.split()).model, max_length=256)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_qk_norm": True}, "use_qk_norm=False, and this one has True"),
        ({"linear_rope": ...}, "linear_rope=False, and this one has True"),
        ({"head_dim": 32}, "head_dim=64, and this one has 32"),
        ({"hidden_size": ...}, "its config has no hidden_size"),
    ],
)
def test_a_ling_that_we_cannot_compute_is_refused(tmp_path, change, message):
    config = Ling26().config(compose(["model=ling_tiny"]).model).to_dict() | change
    (tmp_path / "config.json").write_text(json.dumps({key: x for key, x in config.items() if x is not ...}))
    with pytest.raises(ValueError, match=message):
        folder_architecture(tmp_path)
