"""Segments and sequence parallelism give the gradients of plain backpropagation."""

from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from families import RECURRENCES
from helpers import compiling_with, gradients, slow, worst_error
from ranks import run_ranks
from runs import small_config, weights

from tnl.data.sampling.stream import Batch, TokenStream
from tnl.kernels.lightning import split as attention_split
from tnl.model.configuration import TnlConfig
from tnl.model.modeling import TnlForCausalLM
from tnl.training.feeding.loader import Loader
from tnl.training.feeding.text import open_text
from tnl.training.planning.plan import resolve
from tnl.training.step import passes
from tnl.training.step.engine import Engine
from tnl.training.step.passes import LossWeights
from tnl.training.world import World

T = 48
# Cuts fall at multiples of 12 or 20. Documents start inside slices, at cuts and beside them, and cross up to three.
STARTS = [[0], [0, 5, 12, 20, 24], [0, 11, 13, 47], [0, 30]]
MODEL = ["model.vocab_size=384", f"train.seq_len={T}", "train.batch_size=4", "model.initializer_range=0.2"]
WINDOWED = "model=windowed_tiny model.mixers=[softmax,linear]"
VALUES = "model.value_embeddings=true"
FULL = "model=tuned_llama_tiny model.rope_factor=2 model.rope_original_length=24"
SPARSE = "model=sparse_tiny model.sparse_window=16 model.sparse_picks=4 train.seq_len=240"  # Queries pick from 80 on.
KDA_HYBRID = "model=kda_hybrid_tiny model.mixers=[kda,mla]"
GATED_STATES = "model=delta_tiny model.mixers=[delta,mamba2] model.state_key_heads=1"


def batch_of(rows, length=T):
    ids = torch.randint(384, (4, length + 1), generator=torch.Generator().manual_seed(1))[rows]
    starts = [i * length + start * length // T for i, row in enumerate(rows) for start in STARTS[row]]
    return Batch(ids[:, :-1], ids[:, 1:], torch.tensor([*starts, len(rows) * length], dtype=torch.int32))


def plain(*overrides):
    config = small_config("unused", "unused", *MODEL, *overrides)
    batch = batch_of([0, 1, 2, 3], config.train.seq_len)
    torch.manual_seed(0)
    model = TnlForCausalLM(TnlConfig(**asdict(config.model))).double()
    logits = model(batch.input_ids, cu_seqlens=batch.cu_seqlens if config.data.reset_documents else None).logits
    loss = F.cross_entropy(logits.mT, batch.labels)
    return loss.item(), gradients(model, loss)


def build(*overrides):
    world = World.find()
    config = resolve(small_config("unused", "unused", *MODEL, *overrides), world, vocabulary=384)
    world.connect(2)
    engine = Engine(config, world)
    mine = torch.arange(4).chunk(engine.mesh.data_ranks)[engine.mesh.data_rank]
    return engine, [batch_of(rows.tolist(), config.train.seq_len) for rows in mine.split(2)]


def engine_gradients(drop_state_gradient, *overrides):
    """With an epsilon far above any gradient, Adam moves the weights by `lr / epsilon` times the gradient."""
    if drop_state_gradient:
        passes.later_losses = lambda *_: 0.0
        attention_split._LaterRanks.apply = lambda o, *_: o
    engine, batches = build("optimizer.eps=1e9", "optimizer.weight_decay=0", "optimizer.clip=0", *overrides)
    before, validation, loss = weights(engine), engine.evaluate(batches), engine.step(batches, 1e15).loss
    return loss, validation, {name: (before[name] - x) / 1e6 for name, x in weights(engine).items()}


@pytest.mark.parametrize(
    ("ranks", "cuts", "shared"),
    [
        (1, "train.segment_len=12 parallel.zero_stage=0", ""),
        (1, "train.segment_len=20 train.recompute=elementwise", "model.decay=per_token model.learn_lrpe=true"),
        (2, "train.segment_len=20 parallel.zero_stage=2 train.recompute=full", "model.decay=learned"),
        (1, "train.segment_len=20", "model=hgrn_tiny"),
        (2, "train.segment_len=20 parallel.zero_stage=3 train.recompute=elementwise", " ".join(RECURRENCES)),
        slow(2, "train.segment_len=12 parallel.zero_stage=3", "data.reset_documents=false"),
        (2, "parallel.sequence=2 parallel.zero_stage=0 train.recompute=full", "model.decay=learned"),
        (2, "parallel.sequence=2 parallel.zero_stage=3", "data.reset_documents=false"),
        slow(4, "parallel.sequence=4 train.recompute=elementwise", "model.decay=per_token"),
        (4, "parallel.sequence=2 parallel.zero_stage=2", ""),
        (1, "train.segment_len=20 train.recompute=mlp", f"{WINDOWED} model.window=6 model.norm=rms"),
        (1, "train.segment_len=2", f"{WINDOWED} model.window=30"),
        slow(1, "train.segment_len=20 train.recompute=full", f"{WINDOWED} model.window=6 {VALUES}"),
        slow(2, "parallel.sequence=2 parallel.zero_stage=3 train.recompute=full", f"{WINDOWED} {VALUES}"),
        slow(1, "train.segment_len=20", "model=qkvu_tiny model.learn_lrpe=true"),
        slow(2, "parallel.sequence=2 parallel.zero_stage=3 train.recompute=full", f"{WINDOWED} model.window=6"),
        (
            4,
            "parallel.sequence=4 train.recompute=elementwise",
            f"{WINDOWED} model.window=30 model.mixers=[softmax,qkvu]",
        ),
        (2, "parallel.sequence=2", f"{SPARSE} model.mixers=[sparse,softmax]"),
        slow(4, "parallel.sequence=4 train.recompute=elementwise", f"{SPARSE} model.mixers=[linear,sparse]"),
        slow(2, "parallel.sequence=2 parallel.zero_stage=3 train.recompute=full", FULL),
        slow(4, "parallel.sequence=4", "model=llama_tiny data.reset_documents=false"),
        (1, "train.segment_len=20 train.recompute=elementwise", GATED_STATES),
        (2, "parallel.sequence=2 parallel.zero_stage=3 train.recompute=full", GATED_STATES),
        slow(1, "train.segment_len=20 train.recompute=elementwise", "model=kda_tiny"),
        slow(2, "parallel.sequence=2 parallel.zero_stage=3 train.recompute=full", KDA_HYBRID),
        slow(4, "parallel.sequence=4", f"{KDA_HYBRID} model.kda_floor=null model.kda_rank=8 model.mla_query_rank=8"),
    ],
)
@pytest.mark.sampled(2)
def test_loss_and_gradients_equal_plain_backpropagation(ranks, cuts, shared):
    expected_loss, expected = plain(*shared.split())
    for loss, validation, actual in run_ranks(ranks, engine_gradients, False, *cuts.split(), *shared.split()):
        assert (loss, validation) == pytest.approx((expected_loss, expected_loss), rel=1e-6)
        assert worst_error(actual, expected) < 1e-5


@pytest.mark.parametrize(("ranks", "cut"), [(1, "train.segment_len=12"), (2, "parallel.sequence=2")])
def test_the_comparison_fails_without_the_state_gradient(ranks, cut):
    assert worst_error(run_ranks(ranks, engine_gradients, True, cut)[0][2], plain()[1]) > 0.01


def messages_by_length():
    engine, sent = build("parallel.sequence=2")[0], {}
    for length in (64, 512):
        ids, sent[length] = torch.zeros(1, length, dtype=torch.long), []
        with torch.profiler.profile(record_shapes=True) as profile:
            engine._passes.backward(Batch(ids, ids, torch.tensor([0, length], dtype=torch.int32)), LossWeights(1, 1))
        sent[length] = [
            (event.name, 4 * torch.Size(event.input_shapes[0]).numel())
            for event in profile.events()
            if event.name.startswith("gloo:")
        ]
    return sent


@pytest.mark.slow
def test_each_layer_sends_one_state_each_way_whatever_the_length():
    lrpe, other = (("gloo:all_gather", 4 * 2 * (K * 16 + 1)) for K in (32, 16))  # two heads: a state and a decay each
    for sent in run_ranks(2, messages_by_length):
        assert sent[64] == sent[512] == [lrpe, other, other, lrpe]


def test_a_length_warm_up_keeps_the_tokens_of_each_step(text):
    config = small_config(text, "unused", "train.length_warmup=[[1,8],[2,16]]", "train.micro_batch_size=4")
    mixture = open_text(config.data, validating=False).mixture
    loader = Loader(mixture.stream(0), config.train, World(0, 1, torch.device("cpu")).mesh(1))
    steps = [torch.stack([batch.input_ids for batch in loader.batches(step + 1, 256 * step)]) for step in range(3)]
    assert [ids.shape for ids in steps] == [(2, 16, 8), (2, 8, 16), (2, 4, 32)]
    expected = TokenStream(mixture.corpora["train"], 0).batch(0, 1, 768).input_ids[0]
    assert torch.equal(torch.cat([ids.flatten() for ids in steps]), expected)


def compiled_gradients(*overrides):
    torch.compile = compiling_with("aot_eager")
    return engine_gradients(False, "train.compile=true", "train.recompute=elementwise", *overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "cut", "model"),
    [
        (1, "train.segment_len=20", "model.lrpe_layers=[]"),
        slow(2, "parallel.sequence=2", "model.lrpe_layers=[]"),
        slow(2, "parallel.sequence=2", KDA_HYBRID),
        slow(1, "train.segment_len=24 train.recompute=none", f"{WINDOWED} model.mixers=[softmax] model.window=30"),
        slow(2, "parallel.sequence=2 train.recompute=none", f"{WINDOWED} model.mixers=[softmax] model.window=30"),
    ],
)
def test_compiled_blocks_give_the_same_gradients(ranks, cut, model):
    actual = run_ranks(ranks, compiled_gradients, *cut.split(), *model.split())[0][2]
    assert worst_error(actual, plain(*model.split())[1]) < 1e-5


def graphs_after_each_step():
    """Steps in segments, with ever more documents in each."""
    graphs = []
    torch.compile = compiling_with(lambda graph, _: graphs.append(1) or graph)
    shape = ["model.hidden_size=128", "train.segment_len=24"]
    engine, _ = build("model=windowed_tiny", "model.mixers=[softmax]", "train.compile=true", *shape)
    batch = batch_of([0])
    counts = []
    for documents in (4, 5, 6):
        starts = [segment + 3 * n for segment in (0, 24) for n in range(documents)]
        engine.step([batch._replace(cu_seqlens=torch.tensor([*starts, T], dtype=torch.int32))], 0.01)
        counts.append(len(graphs))
    return counts


@pytest.mark.slow
def test_another_number_of_documents_in_a_segment_compiles_nothing_more():
    [(first, *later)] = run_ranks(1, graphs_after_each_step)
    assert later == [first, first]
