"""The diagnostics are those of plain PyTorch, and change nothing."""

import gzip
import json
import math
from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from helpers import compiling_with, gradients, slow
from ranks import run_ranks
from runs import column, same_weights, small_config, train

from tnl.model.configuration import TnlConfig
from tnl.model.modeling import TnlForCausalLM
from tnl.training.feeding.text import open_text

SHORT = ["train.steps=2", "model.vocab_size=384", "model.tie_word_embeddings=false", "validation.every=0"]
SHORT += ["checkpoint.enabled=false", "optimizer.clip=0.1"]
EVERY_STEP = "train.diagnostics_every=1"


def train_each(text, folder, runs):
    return [train(text, folder / str(number), *SHORT, *words)[0] for number, words in enumerate(runs)]


def plain(text):
    config = small_config(text, "unused", *SHORT)
    batch = open_text(config.data, validating=False).mixture.stream(0).batch(0, 8, 32)
    torch.manual_seed(0)
    model = TnlForCausalLM(TnlConfig(**asdict(config.model))).double()
    outputs = []
    for block in model.model.layers:
        block.register_forward_hook(lambda _block, _inputs, output: outputs.append(output[0]))
    loss = F.cross_entropy(model(batch.input_ids, cu_seqlens=batch.cu_seqlens).logits.mT, batch.labels)

    def by_layer(tensors):
        parts = {"embed_tokens": "embed_tokens", "0": "layers.0.", "1": "layers.1.", "lm_head": "lm_head"}
        return {
            key: math.hypot(*(x.norm().item() for name, x in tensors.items() if part in name))
            for key, part in parts.items()
        }

    return {
        "activation_rms": {str(layer): x.square().mean().sqrt().item() for layer, x in enumerate(outputs)},
        "layer_weight_norm": by_layer(dict(model.named_parameters())),
        "layer_grad_norm": by_layer(gradients(model, loss)),
    }


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, ["parallel.zero_stage=0", "train.segment_len=12", "optimizer.kind=muon"]),
        (2, ["parallel.zero_stage=1 optimizer.kind=muon", "parallel.zero_stage=2 parallel.sequence=2"]),
        (2, ["parallel.zero_stage=3"]),
        slow(2, ["parallel.zero_stage=3 parallel.shard_ranks=1"]),
    ],
)
@pytest.mark.sampled(3)
def test_the_norms_by_layer_are_plain_pytorchs(text, tmp_path, ranks, layouts):
    run_ranks(ranks, train_each, text, tmp_path, [[EVERY_STEP, *layout.split()] for layout in layouts])
    for key, expected in plain(text).items():
        for number, layout in enumerate(layouts):
            assert column(tmp_path / str(number), key)[0] == pytest.approx(expected, rel=1e-4), (key, layout)


def test_they_leave_the_run_as_it_is_and_tell_the_sources_apart(text, write_jsonl, tmp_path):
    others = write_jsonl([f"{number}" * 9 for number in range(900)])
    mixed = ["data.path=null", f"data.sources.words.path={text}", f"data.sources.digits.path={others}"]
    mixed += ["train.batch_size=64", "train.steps=4", "model=delta_hybrid_tiny", "model.mixers=[delta,softmax]"]
    [(without, with_them)] = run_ranks(1, train_each, text, tmp_path, [mixed, [*mixed, "train.diagnostics_every=2"]])
    assert same_weights(without, with_them)

    third, fourth = map(json.loads, (tmp_path / "1" / "metrics.jsonl").read_text().splitlines()[2:])
    assert "largest_state" not in third
    assert 0 < fourth["largest_state"]["0"] < 100
    tokens = {name: count - third["source_tokens"][name] for name, count in fourth["source_tokens"].items()}
    assert sum(fourth[f"loss/{name}"] * count for name, count in tokens.items()) / 2048 == pytest.approx(fourth["loss"])
    assert abs(fourth["loss/words"] - fourth["loss/digits"]) > 0.01


def compilations_after_each_step(text, run):
    from torch._dynamo.utils import counters

    from tnl.training.step.engine import Engine

    step, counts = Engine.step, []
    torch.compile = compiling_with("eager")

    def step_and_count(*arguments, **options):
        result = step(*arguments, **options)
        counts.append(counters["stats"]["unique_graphs"])
        return result

    Engine.step = step_and_count
    train(text, run, *SHORT, "train.compile=true", "train.steps=4", "train.diagnostics_every=3")
    return counts


@pytest.mark.slow
def test_they_cause_no_compilation(text, tmp_path):
    [counts] = run_ranks(1, compilations_after_each_step, text, tmp_path / "run")
    assert counts == [counts[0]] * 4
    assert counts[0] > 0


def test_the_profiler_traces_the_step_that_it_is_given_with_its_phases(text, tmp_path):
    run_ranks(
        1,
        train,
        text,
        tmp_path,
        *SHORT,
        "train.profile_step=2",
        "train.diagnostics_every=2",
        "train.micro_batch_size=4",
    )
    names = {
        event.get("name")
        for event in json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    }
    assert {"data", "diagnostics", "micro-batch 1", "micro-batch 2", "forward", "backward", "update"} <= names
