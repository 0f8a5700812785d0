"""`model.base_width` and `model.base_layers` give muP and CompleteP, although the forward pass has no multipliers."""

from dataclasses import asdict

import pytest
import torch
import yaml
from families import MODELS
from helpers import slow
from ranks import run_ranks
from runs import SMALL, build, column, commands, small_config, training_corpus
from torch.nn.utils.parametrize import register_parametrization

from tnl.common.errors import ConfigError
from tnl.configs.load import compose
from tnl.data.sampling.stream import TokenStream
from tnl.model.configuration import TnlConfig
from tnl.model.feed_forwards.glu import Glu
from tnl.model.modeling import TnlForCausalLM
from tnl.training.parametrisation import scale_initial_weights, scalings
from tnl.training.zero.groups import Groups

# The model has width 32 and 2 layers, so m = 4 and l = 2. AdamW's epsilon is large enough to matter.
PAPER = [
    "model=llama_tiny", "model.scale_embedding=true", "model.tie_word_embeddings=true", "model.norm_eps=1e-20",
    "optimizer.eps=1e-3", "optimizer.clip=0", "model.base_width=8", "model.base_layers=1",
]  # fmt: skip
M, L, RATE, POSITIONS = 4, 2, 0.02, (0, 256, 512, 768)


class Times(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def with_multipliers(text):
    """Trains as table 1 of arXiv 2505.01618 says, with multipliers on the residual branches and on the logits."""
    config = small_config(text, "unused", *PAPER, "model.vocab_size=384")
    torch.manual_seed(0)
    model = TnlForCausalLM(TnlConfig(**asdict(config.model)))
    matrices = [x for x in model.model.layers.parameters() if x.ndim == 2]
    groups = [
        {"params": matrices, "lr": RATE / M, "weight_decay": 0.1 * M, "eps": 1e-3 / M / L},
        {"params": [x for x in model.model.layers.parameters() if x.ndim == 1], "eps": 1e-3 / M / L},
        {"params": [model.lm_head.weight], "weight_decay": 0.1, "eps": 1e-3 / M},
        {"params": [model.model.norm.weight], "eps": 1e-3 / M},
    ]
    adam = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95), weight_decay=0)
    for x in matrices:
        x.data /= M**0.5
    for block in model.model.layers:
        for last in (block.mixer.out, block.mlp.down):
            register_parametrization(last, "weight", Times(1 / L))
    model.model.embed_tokens.register_forward_hook(lambda _, __, x: x / M**0.5)  # Its scale stays the base's sqrt(d).
    stream, losses = TokenStream(training_corpus(config), 0), []
    for position in POSITIONS:
        batch = stream.batch(position, 8, 32)
        logits = model(batch.input_ids, cu_seqlens=batch.cu_seqlens).logits / M
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.labels.flatten())
        loss.backward()
        adam.step()
        adam.zero_grad()
        losses.append(loss.item())
    return losses


def engine_losses(text, *overrides):
    engine, loader, _ = build(text, *overrides)
    return [engine.step(loader.batches(1, position), RATE).loss for position in POSITIONS]


@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (2, 3), slow(1, 0), slow(2, 2)])
def test_a_run_has_the_losses_of_the_published_form_with_multipliers(text, ranks, stage):
    expected = with_multipliers(text)
    assert expected[-1] < expected[0] - 0.1
    losses = run_ranks(ranks, engine_losses, text, *PAPER, f"parallel.zero_stage={stage}")[0]
    assert losses == pytest.approx(expected, abs=2e-5)


def feature_change(width, layers, *overrides):
    """Returns the RMS by which two steps move the last hidden states and the logits."""
    shape = {"hidden_size": width, "num_attention_heads": width // 16, "intermediate_size": 2 * width}
    keys = shape | {"num_hidden_layers": layers, "vocab_size": 64, "initializer_range": 0.08}
    config = compose([*overrides, *(f"model.{key}={x}" for key, x in keys.items())])
    torch.manual_seed(0)
    model = TnlForCausalLM(TnlConfig(**asdict(config.model)))
    scale_initial_weights(model, config.model)
    groups = Groups(model, config.optimizer)
    groups.locate_matrices(None)
    ids = torch.randint(64, (2, 17), generator=torch.Generator().manual_seed(0))
    before = model(ids, output_hidden_states=True)
    for _ in range(2):
        model(ids[:, :-1], targets=ids[:, 1:]).loss.backward()
        with groups.stepping(2e-4):
            groups.optimizer.step()
        model.zero_grad()
    after = model(ids, output_hidden_states=True)
    pairs = (before.hidden_states[-1], after.hidden_states[-1]), (before.logits, after.logits)
    return [(new - old).square().mean().sqrt().item() for old, new in pairs]


BASE = ["model.base_width=64", "model.base_layers=2"]
SCALED_EMBEDDING = [
    ["model=tnl_tiny"],
    ["model=windowed_tiny", "model.mixers=[linear,softmax]", "optimizer=muon"],
    slow(["model=windowed_tiny", "model.mixers=[linear,softmax]", "model.value_embeddings=true", "optimizer=muon"]),
    slow(["model=tnl_tiny", "model.tie_word_embeddings=false", "model.experts=4", "optimizer=muon"]),
]


@pytest.mark.parametrize("overrides", [*SCALED_EMBEDDING, slow(["model=mamba2_tiny"])])
def test_a_step_moves_the_features_equally_far_at_any_width(overrides):
    """This is the coordinate check of arXiv 2203.03466. Without the keys, the same steps go much further."""
    hidden, logits = feature_change(64, 2, *overrides, *BASE)
    wide_hidden, wide_logits = feature_change(256, 2, *overrides, *BASE)
    assert wide_hidden == pytest.approx(hidden, rel=0.25)
    assert wide_logits < 1.1 * logits < feature_change(256, 2, *overrides)[1] / 1.5


@pytest.mark.parametrize("overrides", SCALED_EMBEDDING)
def test_a_step_moves_the_features_no_further_in_a_deeper_model(overrides):
    """An embedding that is not scaled is much smaller than a block's output, and this holds only at greater depths."""
    shallow, deep = (feature_change(64, layers, *overrides, *BASE)[0] for layers in (2, 8))
    assert deep < 1.25 * shallow < feature_change(64, 8, *overrides)[0]


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.sampled(3)
def test_each_family_scales_with_the_shape_and_is_unchanged_at_its_base(family):
    shape = ["model.num_hidden_layers=2", "model.vocab_size=384", "model.base_width=128", "model.base_layers=2"]
    model = compose([*MODELS[family], *shape]).model
    assert scalings(model) == {}
    model.base_layers = 1
    halved = {name for name, scaling in scalings(model).items() if scaling.initial != 1}
    assert halved == {f"model.layers.{layer}.{last}.weight" for layer in (0, 1) for last in ("mixer.out", "mlp.down")}


def test_a_low_rank_gate_scales_by_the_side_that_grows():
    factors = scalings(compose(["model.base_width=32"]).model)
    assert factors["model.layers.0.mixer.gate_down.weight"][:3] == (1 / 4, 1 / 4, 1 / 4)
    assert factors["model.layers.0.mixer.gate_up.weight"][:3] == (1, 1, 1)
    assert factors["model.layers.0.mixer.qkv.weight"][:3] == (1 / 2, 1 / 4, 1 / 2)


def test_a_layer_that_hides_its_last_matrix_is_refused(monkeypatch):
    build_glu = Glu.__init__

    def rename(self, *arguments):
        build_glu(self, *arguments)
        self.last = self.down
        del self.down

    monkeypatch.setattr(Glu, "__init__", rename)
    with pytest.raises(ConfigError, match=r"last linear layer of Glu\. Name that layer `down`"):
        scalings(compose(["model.base_layers=2"]).model)


def test_a_resume_continues_exactly_and_a_fine_tune_keeps_the_base(text, tmp_path):
    small = [word for word in SMALL if not word.startswith("optimizer.lr")]
    new = [*small, f"data.path={text}", "optimizer=muon", "model.base_width=16", "model.base_layers=1", "train.steps=4"]
    tuning = ["run.init_from=whole", f"data.path={text}", "train.steps=1", "train.seq_len=32", "wandb.mode=disabled"]
    lines = [*new, "run.dir=whole"], [*new, "run.dir=parts", "run.stop_at_step=2"], ["run.dir=parts"]
    run_ranks(1, commands, tmp_path, *lines, [*tuning, "validation.every=0", "run.dir=tuned"])
    assert column(tmp_path / "parts", "loss") == column(tmp_path / "whole", "loss")
    whole, tuned = (yaml.safe_load((tmp_path / name / "config.yaml").read_text()) for name in ("whole", "tuned"))
    assert (whole["optimizer"]["lr"], tuned["optimizer"]["lr"]) == pytest.approx((0.6 / 16, 0.06 / 16))
    assert (tuned["model"]["base_width"], tuned["model"]["base_layers"]) == (16, 1)
