"""Contract tests for a feed-forward layer, on a CPU. docs/guides/plugins.md shows how to run them on your own."""

import copy

import pytest
import torch
from torch import Tensor

from ..configs.schema import RECOMPUTE_LEVELS
from ..model.layout import Layout
from ..model.modeling import TnlForCausalLM
from ..training.step.fusing import use_fp8
from .mixers import BOUND, MixerTests, random_ids
from .models import error, gradients, worst_error


def training_pass(model: TnlForCausalLM, ids: Tensor) -> dict[str, Tensor]:
    """Returns the gradients of the cross-entropy plus the auxiliary loss, and beside them the layers' metrics."""
    output = model.train()(ids, targets=ids)
    return gradients(model, output.loss + output.get("aux_loss", 0)) | output.get("metrics", {})


class FeedForwardTests(MixerTests):
    """Subclass it as `Test...`, with the `overrides` that give a model your layer.

    The model must also pass the tests of a mixer, which check causality, decoding, bf16 and export.
    """

    def test_each_token_is_transformed_on_its_own(self, model: TnlForCausalLM) -> None:
        layer, x = model.model.layers[-1].mlp, torch.randn(30, model.config.hidden_size)
        whole, _ = layer(x, Layout.of_rows(1, 30, None, x.device))
        alone = [layer(token, Layout.of_rows(1, 1, None, x.device))[0] for token in x.split(1)]
        assert error(torch.cat(alone), whole) < BOUND

    def test_every_call_reports_the_same_names_and_means_over_its_tokens(self, model: TnlForCausalLM) -> None:
        ids = random_ids(1, 40)
        once, twice, single = (model.train()(rows, targets=rows) for rows in (ids, ids.repeat(2, 1), ids[:, :1]))
        assert list(once) == list(single)
        assert list(once.get("metrics", ())) == list(single.get("metrics", ()))
        if "aux_loss" in once:
            assert once.aux_loss.requires_grad
            assert error(twice.aux_loss, once.aux_loss) < BOUND
        if once.get("metrics"):
            assert worst_error(twice.metrics, once.metrics) < BOUND

    def test_a_training_pass_changes_no_weight_or_buffer(self, model: TnlForCausalLM) -> None:
        before = copy.deepcopy(model.state_dict())
        training_pass(model, random_ids(2, 30))
        assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())

    @pytest.mark.parametrize("level", RECOMPUTE_LEVELS[1:])
    def test_recomputation_changes_nothing_that_it_reports(self, model: TnlForCausalLM, level: str) -> None:
        ids = random_ids(2, 30)
        expected = training_pass(model, ids)
        model.set_recompute(level)
        assert worst_error(training_pass(model, ids), expected) < 1e-6

    def test_a_block_compiles_whole(self, model: TnlForCausalLM) -> None:
        """A run on a GPU compiles each block, unless train.compile=false."""
        ids = random_ids(2, 30)
        expected = training_pass(model, ids)
        model.set_recompute("elementwise")
        torch.compiler.reset()
        model.model.layers[-1].compile_whole(backend="aot_eager")
        assert worst_error(training_pass(model, ids), expected) < BOUND

    @pytest.mark.parametrize("level", RECOMPUTE_LEVELS[2:])
    def test_it_trains_in_an_fp8_run_with_or_without_recomputation(self, model: TnlForCausalLM, level: str) -> None:
        ids = random_ids(2, 30)
        plain_loss = model(ids, targets=ids).loss
        use_fp8(model, model.dtype)
        expected = training_pass(model, ids)
        assert error(model(ids, targets=ids).loss, plain_loss) < 0.02
        model.set_recompute(level)
        assert worst_error(training_pass(model, ids), expected) < 1e-6

    def test_it_reads_no_values_if_it_says_that_it_can_be_replayed(self, model: TnlForCausalLM) -> None:
        layer = model.model.layers[-1].mlp
        if not layer.can_replay(model.config.architecture):
            pytest.skip("it does not say so")
        x = torch.empty(30, model.config.hidden_size, device="meta")  # reading a value of such a tensor raises
        assert layer.to("meta").train()(x, Layout.of_rows(1, 30, None, x.device))[0].shape == x.shape
