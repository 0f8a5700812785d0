"""A mixer and a feed-forward layer from the example package, with their own options and an auxiliary loss."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from helpers import compiling_with, error, gradients, slow, small_model, worst_error
from ranks import run_ranks
from runs import SMALL, build, column, commands, weights
from tnl_plugins.experts import Experts
from transformers import AutoModelForCausalLM

from tnl.common.errors import ConfigError
from tnl.configs.load import compose
from tnl.model.configuration import TnlConfig
from tnl.model.convert.llama import is_llama
from tnl.model.convert.native import native_architecture
from tnl.model.decoding.slots import Slots
from tnl.model.decoding.step import advance
from tnl.model.feed_forward import Auxiliary
from tnl.model.modeling import TnlForCausalLM
from tnl.model.parts.sublayer import FusedFeedForward
from tnl.scripts import export
from tnl.testing.feed_forwards import FeedForwardTests
from tnl.testing.mixers import MixerTests
from tnl.training.huggingface.pretrained import load_pretrained
from tnl.training.planning.activations import Mode, saved_bytes
from tnl.training.step.fusing import use_fp8

MIXER = "model.mixers=[linear,tnl_plugins.mixer.MovingAverage]"
EXPERTS = "model.feed_forward=tnl_plugins.experts.Experts"
# Without the balancing loss, the auxiliary loss is a sum over tokens, so it cannot depend on how a step is cut up.
PER_TOKEN = [EXPERTS, "model.options.balance_loss=0", "model.options.router_z_loss=0.5"]


class TestTheExampleMixer(MixerTests):
    overrides = [MIXER, "model.options.expansion=2"]


class TestTheExampleExperts(FeedForwardTests):
    overrides = [EXPERTS, "model.options.experts=3", "model.short_conv=2"]

    @pytest.mark.slow
    def test_a_block_compiles_whole(self, model):
        super().test_a_block_compiles_whole(model)


def test_each_example_has_fewer_than_60_lines():
    files = (Path(__file__).parents[2] / "examples" / "plugins").glob("*/*.py")
    assert 0 < max(len(file.read_text().splitlines()) for file in files) < 60


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([EXPERTS, "model.options.expert=3"], r"Did you mean model.options.experts\?(.|\n)*active_experts=2  How many"),
        ([EXPERTS, "model.options.experts=many"], "model.options.experts must have the type int"),
        ([EXPERTS, "model.options.experts=1"], "active_experts must be at most"),
        (["model.options.experts=3"], "No options are declared by LinearAttention and Glu"),
        (["model.feed_forward=tnl_plugins.mixer.MovingAverage"], "must be a subclass of .*FeedForward"),
        (["model.feed_forward=swiglu"], "takes experts, glu, or a class of your own"),
    ],
)
def test_a_wrong_key_is_refused_with_its_fix(words, message):
    with pytest.raises(ConfigError, match=message):
        compose(words)


def test_a_model_with_another_feed_forward_layer_has_no_native_export():
    for family in ("llama", "delta"):
        architecture = compose([f"model={family}_tiny", EXPERTS]).model
        assert not is_llama(architecture)
        with pytest.raises(ConfigError, match=r"no model\.feed_forward="):
            native_architecture(architecture, max_length=64)


def test_flops_count_only_the_active_experts():
    dense, sparse = small_model("model.intermediate_size=192"), small_model(EXPERTS, "model.options.experts=3")
    assert sparse.flops_per_token(0) - dense.flops_per_token(0) == pytest.approx(2 * 6 * 64 * 3)  # the two routers


def test_the_loss_of_labels_has_the_auxiliary_loss_in_training_alone():
    model, ids = small_model(*PER_TOKEN), torch.randint(384, (2, 20))
    cross_entropy = model(ids, labels=ids).loss
    whole = model.train()(ids, labels=ids)
    assert error(whole.loss, cross_entropy + whole.aux_loss) < 1e-6
    accumulated = sum(model(row, labels=row, num_items_in_batch=38).loss for row in ids.split(1))
    assert error(accumulated, whole.loss) < 1e-6


def steps_of(text, masked, *settings):
    """For `run_ranks`: each setting's weights before one step, its batches, and what that step saw."""
    torch.compile = compiling_with("aot_eager")
    results = []
    for words in settings:
        engine, loader, _ = build(text, *PER_TOKEN, "optimizer.clip=0", *words.split())
        batches = loader.batches(1, position=0)
        if masked:  # the micro-batches get very different numbers of targets
            batches = [x._replace(labels=x.labels.masked_fill(x.input_ids % 3 > 0, -100)) for x in batches]
            batches[0].labels[:, 8:] = -100
        start = weights(engine)
        result = engine.step(batches, lr=0.0, masked=masked, with_norms=True)
        norms = {name: torch.tensor(gradient) for name, (_, gradient) in engine.norms.items()}
        own = batches if engine.mesh.sequence_rank == 0 else []
        results.append((engine.config.model, start, own, result.loss, engine.metrics, norms))
        engine.close()
    return results


@pytest.mark.parametrize(
    ("ranks", "masked", "settings"),
    [
        (1, True, ["train.micro_batch_size=2 train.recompute=full", "train.micro_batch_size=4 train.segment_len=12"]),
        (2, True, ["train.micro_batch_size=2 parallel.zero_stage=3 train.recompute=mlp", "parallel.sequence=2"]),
        slow(2, False, ["parallel.zero_stage=3 train.compile=true", "parallel.zero_stage=3 train.segment_len=12"]),
    ],
)
def test_a_step_has_the_auxiliary_loss_and_the_metrics_of_one_pass_over_all_its_tokens(text, ranks, masked, settings):
    for setting, of_ranks in zip(settings, zip(*run_ranks(ranks, steps_of, text, masked, *settings))):
        architecture, start, _, loss, metrics, norms = of_ranks[0]
        batches = [batch for _, _, own, *_ in of_ranks for batch in own]
        size = batches[0].input_ids.numel()
        bounds = torch.cat([batch.cu_seqlens + n * size for n, batch in enumerate(batches)]).unique()
        model = TnlForCausalLM(TnlConfig(**asdict(architecture))).double().train()
        model.load_state_dict(start, strict=False)  # the tied head has no entry
        ids, labels = (torch.cat([batch[index] for batch in batches]) for index in (0, 1))
        output = model(ids, targets=labels, cu_seqlens=bounds)
        expected = {name: x.norm() for name, x in gradients(model, output.loss + output.aux_loss).items()}
        assert worst_error(norms, expected) < 1e-4, setting
        assert loss == pytest.approx(output.loss.item(), rel=1e-5), setting
        assert metrics["aux_loss"] == pytest.approx(output.aux_loss.item(), rel=1e-5), setting
        assert metrics["top_score/1"] == pytest.approx(output.metrics["top_score/1"].item(), rel=1e-5), setting


def replayed_and_eager(text, precision):
    runs = []
    for graph in ("true", "false"):
        words = [EXPERTS, f"train.precision={precision}", f"train.cuda_graph={graph}", "train.micro_batch_size=4"]
        engine, loader, _ = build(text, *words, "model.hidden_size=256", "train.seq_len=256")
        steps = (engine.step(loader.batches(n + 1, position=n * loader.tokens_per_step), lr=0.01) for n in range(4))
        runs.append([{"loss": step.loss, "norm": step.grad_norm} | engine.metrics for step in steps])
        engine.close()
    return runs


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_cuda_graph_replays_the_auxiliary_loss_and_the_metrics(text, precision):
    replayed, eager = replayed_and_eager(text, precision)
    assert "aux_loss" in eager[-1]
    assert replayed == [pytest.approx(step, rel=1e-3) for step in eager]


def test_a_run_logs_resumes_and_exports_them_and_refuses_a_changed_option(text, tmp_path):
    words = [*SMALL, f"data.path={text}", MIXER, EXPERTS, "model.options.experts=3", "optimizer=muon", "train.steps=4"]
    *_, changed, resumed = run_ranks(
        1,
        commands,
        tmp_path,
        [*words, "run.dir=whole"],
        [*words, "run.dir=parts", "run.stop_at_step=2"],
        ["run.dir=parts", "model.options.longest=9"],
        ["run.dir=parts"],
    )[0]
    assert "model.options.longest was 256.0 and is now 9.0" in changed
    assert "At step 4 of 4" in resumed
    for key in ("loss", "aux_loss", "largest_load/1"):
        assert column(tmp_path / "parts", key) == column(tmp_path / "whole", key)
        assert min(column(tmp_path / "whole", key)) > 0

    out = tmp_path / "export"
    export.main([f"run={tmp_path / 'parts'}", f"out={out}", "dtype=fp32"])
    stored = json.loads((out / "config.json").read_text())
    assert (stored["format_version"], stored["options"]["experts"], stored["options"]["longest"]) == (4, 3, 256)
    ids = torch.randint(256, (2, 20))
    carried = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert not isinstance(carried.model.layers[0].mlp, Experts)
    assert error(carried(ids).logits, load_pretrained(str(tmp_path / "whole"), device="cpu")[0](ids).logits) < 1e-6

    assert error(load_pretrained(str(out), device="cpu")[0](ids).logits, carried(ids).logits) < 1e-6


class Gated(FusedFeedForward):
    """A fused layer with an auxiliary loss, which goes through `project` and `output`."""

    def __init__(self, architecture, layer):
        super().__init__()
        self.up, self.down = torch.nn.Linear(64, 96, bias=False), torch.nn.Linear(96, 64, bias=False)

    def forward_fused(self, sublayer, layout):
        [hidden] = sublayer.project(self.up)
        return sublayer.output(hidden.relu(), self.down), Auxiliary(hidden.square().mean())


class Selecting(Gated):
    """Reads its tensors' values, as experts that gather their tokens do."""

    def forward_fused(self, sublayer, layout):
        y, auxiliary = super().forward_fused(sublayer, layout)
        return y if y.detach().isfinite().all() else -y, auxiliary


class OnlyOnAGpu(Gated):
    def forward_fused(self, sublayer, layout):
        raise TypeError("no GPU")


@pytest.fixture
def with_layer(monkeypatch):
    def architecture(layer):
        monkeypatch.setattr("tnl_plugins.Mine", layer, raising=False)
        return replace(small_model().config.architecture, feed_forward="tnl_plugins.Mine")

    return architecture


def test_a_fused_layers_auxiliary_loss_has_its_gradient_in_fp8(with_layer):
    model, ids = TnlForCausalLM(TnlConfig(**asdict(with_layer(Gated)))).train(), torch.randint(384, (2, 40))

    def gradient(weight):
        output = model(ids, targets=ids)
        return gradients(model, output.loss + weight * output.aux_loss)["model.layers.1.mlp.up.weight"]

    expected, without = gradient(10), gradient(0)
    use_fp8(model, model.dtype)
    assert 0 < error(gradient(10), expected) < 0.15 < 0.5 < error(without, expected)


def test_the_memory_of_a_layer_that_reads_values_is_measured_on_the_cpu(with_layer):
    on_meta, on_cpu = (saved_bytes(with_layer(x), 1, Mode("bf16", True), 4, 1024) for x in (Gated, Selecting))
    assert on_cpu == pytest.approx(on_meta, rel=0.02)


def test_a_layer_that_cannot_be_measured_gets_a_stand_in_and_a_warning(with_layer, caplog):
    with caplog.at_level(logging.WARNING):
        assert saved_bytes(with_layer(OnlyOnAGpu), 1, Mode("bf16", True), 4, 1024)["none"] > 0
    assert "does not run on a CPU (no GPU)" in caplog.text


class Halved(Gated):
    def forward_fused(self, sublayer, layout):
        return 0.5 * super().forward_fused(sublayer, layout)[0], None


def test_a_layer_that_would_scale_the_residual_stream_is_refused_in_decoding_and_in_fp8(with_layer):
    model, ids = TnlForCausalLM(TnlConfig(**asdict(with_layer(Halved)))), torch.randint(384, (2, 4))
    with torch.no_grad(), pytest.raises(ValueError, match="Halved must return the result"):
        advance(model, ids[:, 0], Slots.empty(model.model.layers, 2, 4, ids.device))
    use_fp8(model.train(), model.dtype)
    with pytest.raises(ValueError, match="Halved must return the result"):
        model(ids, targets=ids)


class WithTable(Gated):
    def __init__(self, architecture, layer):
        super().__init__(architecture, layer)
        self.up.register_buffer("table", torch.arange(3.0), persistent=False)


def test_a_buffer_that_loading_would_leave_uninitialised_is_refused(with_layer):
    with pytest.raises(ConfigError, match=r"up\.table of WithTable is not saved"):
        TnlForCausalLM(TnlConfig(**asdict(with_layer(WithTable))))
