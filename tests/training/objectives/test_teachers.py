"""Distillation and alignment, against transformers' teacher and plain PyTorch."""

import contextlib
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from helpers import slow
from ranks import run_ranks
from runs import build, column, commands, same_weights, small_config, weights
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_models import save_tokenizer_with_bos, save_transformer

from tnl.artifacts.checkpoint.reading import find_checkpoint, open_checkpoint
from tnl.common.errors import ConfigError
from tnl.configs.load import compose
from tnl.model.layout import Layout
from tnl.model.modeling import TnlForCausalLM
from tnl.training.objectives.registry import find_objective, objective_gib
from tnl.training.planning.plan import resolve
from tnl.training.world import World

STUDENT = ["model=llama_tiny", "model.num_hidden_layers=3", "model.mixers=[delta,softmax]"]
PLAIN_STEP = ["optimizer.clip=0", "optimizer.weight_decay=0", "optimizer.eps=1", "optimizer.betas=[0,0]"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A teacher that has a BOS token, which the data lacks."""
    folder = tmp_path_factory.mktemp("teacher")
    torch.manual_seed(0)
    save_transformer(folder, "qwen3", save_tokenizer_with_bos(folder), num_hidden_layers=3)
    return folder


def distillation_loss(student, theirs, ids, their_ids):
    log_p = theirs(their_ids).logits[0, :, : student.config.vocab_size].detach().log_softmax(-1)
    return F.kl_div(student(ids).logits[0].log_softmax(-1), log_p, reduction="sum", log_target=True)


def alignment_loss(student, theirs, ids, their_ids):
    seen, layers = {}, theirs.model.layers
    hooks = [layers[n].self_attn.register_forward_hook(lambda _, __, y, n=n: seen.update({n: y[0][0]})) for n in (0, 2)]
    with torch.no_grad():
        inputs = theirs(their_ids, output_hidden_states=True).hidden_states
    for hook in hooks:
        hook.remove()
    layout, total = student.model.prepare(Layout.of_rows(1, ids.shape[1], None, ids.device)), 0
    for n, wanted in seen.items():
        block = student.model.layers[n]
        y, _ = block.mixer(block.mixer_norm(inputs[n][0]), layout, None, False)
        total += ((y - wanted).square().sum(1) / wanted.square().sum(1)).sum() / len(seen)
    return total


LOSSES = {"distillation": distillation_loss, "alignment": alignment_loss}


def one_step_of_each(text, teacher, overrides):
    """For `run_ranks`. Returns for each objective the loss and the gradients of a step, and plain PyTorch's."""
    results = {}
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(teacher), AutoTokenizer.from_pretrained(teacher)

    def with_bos(ids):
        return ids.masked_fill(ids == tokenizer.eos_token_id, *tokenizer.encode(""))

    for kind, loss_of in LOSSES.items():
        keys = [f"objective.kind={kind}", f"objective.options.teacher={teacher}", *STUDENT, *PLAIN_STEP, *overrides]
        engine, loader, _ = build(text, *keys, "train.batch_size=2", "train.micro_batch_size=1", "train.seq_len=96")
        before = weights(engine)
        student = TnlForCausalLM(engine.model.config)
        student.load_state_dict(before, strict=False)
        batch = loader._rows.batch(0, 2, 96)
        documents = [batch.input_ids.flatten()[None, a:b] for a, b in pairwise(batch.cu_seqlens.tolist()) if a < b]
        assert len(documents) > 2
        expected = sum(loss_of(student, theirs, ids, with_bos(ids)) for ids in documents) / 192
        expected.backward()
        loss = engine.step(loader.batches(1, 0), lr=1.0).loss
        steps = {name: before[name] - x for name, x in weights(engine).items()}  # Adam's is g / (|g| + 1).
        wanted = {name: x.grad for name, x in student.named_parameters() if x.grad is not None}
        moved = {name: x / (1 - x.abs()) for name, x in steps.items() if x.any()}
        held = sum(x.numel() for x in engine.objective.teacher._body.layers.parameters() if x.dim() > 1)
        results[kind] = loss, expected.item(), moved, wanted, held
        engine.close()
    return results


@pytest.mark.parametrize(
    ("ranks", "overrides", "is_sharded"),
    [
        (2, "parallel.zero_stage=3 train.recompute=full", True),
        slow(1, "train.fused=true", False),
        slow(2, "parallel.zero_stage=0 objective.options.shard_teacher=true", True),
        slow(2, "parallel.zero_stage=2 parallel.sequence=2", False),
        slow(4, "parallel.zero_stage=3 parallel.shard_ranks=2 parallel.sequence=2", True),
    ],
)
def test_a_step_has_the_loss_and_gradients_of_plain_pytorch(text, teacher, ranks, overrides, is_sharded):
    results = run_ranks(ranks, one_step_of_each, text, teacher, overrides.split())[-1]
    for loss, expected, moved, wanted, held in results.values():
        assert loss == pytest.approx(expected, rel=1e-4)
        assert max((moved[name] - x).abs().max() for name, x in wanted.items()) < 1e-6 + 1e-4 * max(
            x.abs().max() for x in wanted.values()
        )
        assert moved.keys() == wanted.keys()
        assert (held == 0) == is_sharded
    assert {name.split(".")[2] for name in results["alignment"][2]} == {"0", "2"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOSSES)
def test_a_run_in_bf16_learns_resumes_and_neither_saves_nor_changes_its_teacher(tmp_path, text, teacher, kind):
    torch.manual_seed(1)
    save_transformer(tmp_path / "other", "qwen3", num_hidden_layers=3)
    new = [*STUDENT, "model.hidden_size=32", f"data.path={text}", "train.seq_len=32", "train.steps=8"]
    new += ["train.precision=bf16", "optimizer=muon", "schedule.warmup_steps=0", "validation.tokens=64"]
    new += [f"objective.kind={kind}", f"objective.options.teacher={teacher}", "wandb.mode=disabled"]
    lines = [[*new, "run.dir=whole"], [*new, "run.dir=parts", "run.stop_at_step=3"]]
    lines += [["run.dir=parts", "objective.options.teacher=other"], ["run.dir=parts"]]
    first, _, changed, _ = run_ranks(2, commands, tmp_path, *lines)[0]
    assert f"Loss:     {kind} from the teacher {teacher}, which is whole on each rank" in first
    assert "frozen model is not the one" in changed
    losses = column(tmp_path / "whole", "loss")
    assert losses == column(tmp_path / "parts", "loss") and losses[-1] < losses[0]
    saved = open_checkpoint(find_checkpoint(tmp_path / "whole", None)).shapes
    assert all(name.startswith("model.") for name in saved) and not any("gain_offset" in name for name in saved)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("distillation data.tokenizer={bpe}", "another tokenizer than the data, as at the id 0"),
        ("distillation train.segment_len=8", "needs whole sequences"),
        ("alignment", "needs the teacher's model.num_hidden_layers=3"),
        ("alignment model=llama_tiny model.num_hidden_layers=3", r"no such layers to align: \[\]"),
        ("alignment model.num_hidden_layers=3 train.precision=fp8", "no FP8 path"),
    ],
)
def test_a_run_that_cannot_learn_from_the_teacher_is_refused_at_once(text, teacher, bpe_folder, overrides, message):
    keys = f"objective.options.teacher={teacher} objective.kind={overrides.format(bpe=bpe_folder)}".split()
    with pytest.raises(ConfigError, match=message):
        resolve(small_config(text, "unused", *keys), World(0, 1, torch.device("cpu")))


def test_the_plan_leaves_room_for_the_teacher_and_shards_a_large_one(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')  # LLaMA 7B, which takes 12.55 GiB in bf16
    keys = ["objective.kind=distillation", f"objective.options.teacher={tmp_path}", "train.precision=bf16"]
    world = World(0, 8, torch.device("cpu"))
    whole, sharded = (objective_gib(compose([*keys, f"train.memory_limit_gib={gib}"]), world) for gib in (80, 40))
    assert whole == pytest.approx(12.55, abs=0.05)
    assert sharded == pytest.approx(12.55 / 8 + 0.38, abs=0.05)
    obstacle = find_objective("distillation").why_no_replay
    assert obstacle(compose([*keys, "train.memory_limit_gib=80"]), world) is None
    assert obstacle(compose([*keys, "train.memory_limit_gib=40"]), world) == "the teacher is sharded"


def connect_on_unequal_gpus(text, teacher):
    world = World.find()
    world.connect(2)
    keys = ["objective.kind=distillation", f"objective.options.teacher={teacher}"]
    own = ["train.memory_limit_gib=0.00001"] if world.rank else ["train.cuda_graph=true"]
    config = small_config(text, "unused", *keys, "train.precision=bf16", *own)
    find_objective("distillation")(config).connect(world, torch.distributed.group.WORLD)


@pytest.mark.slow
def test_no_rank_replays_a_teacher_that_another_must_shard(text, teacher):
    with pytest.raises(ConfigError, match=r"Set objective\.options\.shard_teacher=true"):
        run_ranks(2, connect_on_unequal_gpus, text, teacher)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", LOSSES)
def test_a_cuda_graph_gives_the_same_bits(tmp_path, text, kind):
    shape = {"num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    save_transformer(tmp_path, "qwen3", save_tokenizer_with_bos(tmp_path), **shape)
    keys = [*STUDENT, "model.hidden_size=128", "model.queries_per_key=2", "train.precision=bf16", "train.seq_len=256"]
    keys += [f"objective.kind={kind}", f"objective.options.teacher={tmp_path}"]
    found = []
    for graph in ("false", "null"):
        engine, loader, _ = build(text, *keys, f"train.cuda_graph={graph}")
        with contextlib.closing(engine):
            assert engine.config.train.cuda_graph == (graph == "null")
            found.append(([engine.step(loader.batches(n, n * 2048), 1e-3) for n in range(4)], weights(engine)))
    assert found[0][0] == found[1][0]
    assert same_weights(found[0][1], found[1][1])
