"""Copying a softmax layer into a linear mixer, and measuring what that costs."""

from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, error, small_model

from tnl.configs.load import compose
from tnl.conversion.choosing import layer_effects, most_affected, with_repeats
from tnl.model.configuration import TnlConfig
from tnl.model.convert.linearize import Sample, hybrid_architecture, kept_weights, linear_weights
from tnl.model.layout import Layout
from tnl.model.modeling import TnlForCausalLM
from tnl.training.sharded.frozen import StreamedModel

TEACHER = ["model=llama_tiny", "model.num_attention_heads=4", "model.queries_per_key=2", "model.softmax_head_size=32"]


def built(architecture, blocks, teacher):
    model = TnlForCausalLM(TnlConfig(**asdict(architecture))).eval()
    model.load_state_dict({name: x for name, x in teacher.state_dict().items() if "layers" not in name}, strict=False)
    for block, weights in zip(model.model.layers, blocks, strict=True):
        block.load_state_dict(weights)
    return model


@pytest.mark.parametrize(("mixer", "options"), [("delta", {}), ("kda", {}), ("kda", {"kda_rank": 8}), ("linear", {})])
@torch.no_grad()
def test_a_new_mixer_has_the_teachers_heads_and_the_error_that_is_reported(mixer, options):
    teacher, ids = small_model(*TEACHER), torch.randint(384, (8, 40))
    architecture, block = teacher.config.architecture, teacher.model.layers[0]
    x, layout = teacher.model.embed_tokens(ids.flatten()), Layout.of_rows(8, 40, None, ids.device)
    y, counts = block.mixer_output(x, teacher.model.prepare(layout)), torch.arange(320) % 40 > 3
    student = hybrid_architecture(architecture, [mixer, "softmax"], options)
    sample = Sample(block.mixer_input(x, layout), y, counts, layout)
    weights, reported = linear_weights(block.state_dict(), architecture, student, 0, sample)

    new = built(student, [weights, teacher.model.layers[1].state_dict()], teacher).model.layers[0]
    errors = (new.mixer_output(x, layout) - y).square().sum(1) / y.square().sum(1)
    assert reported == pytest.approx(errors[counts].mean().item(), rel=1e-3) and reported < 0.7  # No output gives 1.
    ours, theirs = new.mixer.qkv.weight.view(12, -1, 64), block.mixer.qkv.weight.view(8, 32, 64)
    assert ours.shape[1] == (16 if mixer == "linear" else 32)
    assert torch.equal(ours, theirs[[0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 7, 7], : ours.shape[1]])


@pytest.mark.parametrize(("mixer", "options"), [("sparse", {}), ("softmax", {"softmax_gate": True})])
@torch.no_grad()
def test_a_kept_layer_computes_what_it_did(mixer, options):
    teacher, ids = small_model(*TEACHER), torch.randint(384, (1, 40))
    student = hybrid_architecture(teacher.config.architecture, [mixer] * 2, options)
    blocks = [kept_weights(block.state_dict(), student) for block in teacher.model.layers]
    assert error(built(student, blocks, teacher)(ids).logits, teacher(ids).logits) < 1e-5


@pytest.mark.parametrize(
    ("device", "dtype", "bound"),
    [(torch.device("cpu"), torch.float32, 1e-3), pytest.param(DEVICE, torch.bfloat16, 0.1, marks=pytest.mark.gpu)],
)
@torch.no_grad()
def test_a_layers_effect_is_the_kl_of_the_model_in_which_it_alone_is_linear(device, dtype, bound):
    teacher, linear = (small_model(*TEACHER, f"model.mixers=[{mixer}]") for mixer in ("softmax", "delta"))
    rows = with_repeats(torch.randint(384, (2, 32)))
    assert torch.equal(rows[:, 28:], rows[:, 4:8])
    expected = []
    for layer in range(2):
        blocks = [block.state_dict() for block in teacher.model.layers]
        new = {name: x for name, x in linear.model.layers[layer].state_dict().items() if name.startswith("mixer")}
        blocks[layer] = {name: x for name, x in blocks[layer].items() if name.startswith("mlp")} | new
        mixers = ["delta" if n == layer else "softmax" for n in range(2)]
        variant = built(
            TnlConfig(**asdict(linear.config.architecture) | {"mixers": mixers}).architecture, blocks, teacher
        )
        log_q, log_p = (model(rows).logits.flatten(0, 1).log_softmax(-1) for model in (variant, teacher))
        expected.append(F.kl_div(log_q, log_p, reduction="batchmean", log_target=True).item())
    models = (StreamedModel(x.config.architecture, x.state_dict(), device, dtype) for x in (teacher, linear))
    assert layer_effects(*models, rows.to(device)) == pytest.approx(expected, rel=bound)
    assert most_affected([0.2, 0.1, 0.5, 0.3], count=2) == [2, 3]


def test_a_student_does_not_scale_its_learning_rates_by_its_teachers_base_shape():
    teacher = compose(["model=llama_tiny", "model.base_width=32", "model.base_layers=2"]).model
    student = hybrid_architecture(teacher, ["delta", "softmax"], {})
    assert (student.base_width, student.base_layers) == (None, None)
