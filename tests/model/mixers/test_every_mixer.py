"""What must hold for every token mixer."""

import copy

import pytest
import torch
from families import MODELS
from helpers import DEVICE, compiling_with, error, gradients, slow, small_model, worst_error
from ranks import run_ranks
from runs import column, train

from tnl.artifacts.export.weights import folder_architecture
from tnl.configs.load import compose
from tnl.configs.schema import RECOMPUTE_LEVELS, recompute_levels
from tnl.model.convert.llama import from_llama_weights
from tnl.model.layout import Layout
from tnl.model.registry import built_in
from tnl.testing.mixers import MixerTests
from tnl.training.huggingface.export import export
from tnl.training.huggingface.pretrained import load_pretrained
from tnl.training.planning.activations import Mode, saved_bytes

# The first three add little or nothing to `linear`, and test_sparse.py repeats the main checks on longer documents.
# `kda` shares most of its code with `delta`, and test_kda.py has quick tests of it and of `mla`.
SLOW_KINDS = ("hybrid", "selective", "ling", "sparse", "kda", "mla", "values")
KINDS = [slow(kind) if kind in SLOW_KINDS else kind for kind in MODELS]


class TestEachFamily(MixerTests):
    @pytest.fixture(autouse=True, params=KINDS)
    def family(self, request):
        self.overrides = MODELS[request.param]

    @pytest.mark.parametrize("backend", ["eager", slow("aot_eager")])
    @pytest.mark.sampled(3)
    def test_a_block_compiles_whole(self, model, backend, monkeypatch):
        """Tracing the backward pass too, as the contract does, takes three times as long."""
        monkeypatch.setattr(torch, "compile", compiling_with(backend))
        super().test_a_block_compiles_whole(model)

    @pytest.mark.slow
    def test_an_exports_own_code_gives_the_same_logits(self, model, tmp_path):
        """`test_each_learns_in_bf16_and_exports_its_weights` checks this too."""
        super().test_an_exports_own_code_gives_the_same_logits(model, tmp_path)


def test_these_tests_cover_every_mixer():
    used = {name for overrides in MODELS.values() for name in compose(overrides).model.mixers}
    assert used == set(built_in("mixers"))


@pytest.mark.parametrize("kind", MODELS)
def test_the_memory_estimate_covers_what_an_eager_block_keeps_of_a_token(kind):
    model = small_model(*MODELS[kind], "model.hidden_size=128").bfloat16().train()
    block = model.model.layers[1]

    def kept_bytes(tokens):
        layout, kept = block.mixer.prepare(Layout.of_rows(1, tokens, None, torch.device("cpu"))), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.untyped_storage()), lambda x: x):
            layout = layout._replace(input_ids=torch.zeros(tokens, dtype=torch.long))
            block(torch.randn(tokens, 128).bfloat16().requires_grad_(), layout, None, False)
        return sum({storage.data_ptr(): storage.nbytes() for storage in kept}.values())

    less, more = (saved_bytes(model.config.architecture, 1, Mode("bf16", False), 1, n)["none"] for n in (128, 256))
    assert 0.9 * (kept_bytes(256) - kept_bytes(128)) < more - less


@pytest.mark.slow
def test_one_compilation_serves_all_lengths_and_each_level_keeps_less(monkeypatch):
    monkeypatch.setattr(torch, "compile", compiling_with("aot_eager"))
    kept = {}
    for level in RECOMPUTE_LEVELS[1:]:
        torch.compiler.reset()
        model, sizes = small_model("model.lrpe_layers=[]").train(), {}
        model.set_recompute(level)
        model.compile_blocks()
        ids = torch.randint(384, (3, 37))
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.setdefault(id(x), x), lambda x: x):
            model.model(ids)
        kept[level] = sum(x.numel() for x in sizes.values() if len(x) == 111) // 111
        with torch.compiler.set_stance("fail_on_recompile"):
            ids = torch.randint(384, (1, 500))
            model(ids, targets=ids).loss.backward()
    mixer = 3 * 64 + 64 + 32 + 64 + 64  # qkv, o, the gate's two products, and the residual after them
    assert kept["mlp"] - kept["full"] == 2 * mixer
    assert kept["elementwise"] - kept["mlp"] == 2 * 2 * 96


def test_mixed_levels_compile_once_each_and_change_no_gradient():
    graphs, ids = [], torch.randint(384, (2, 9))
    model = small_model("model.lrpe_layers=[]", "model.num_hidden_layers=4").train()
    expected = gradients(model, model(ids, targets=ids).loss)
    torch.compiler.reset()
    model.set_recompute(recompute_levels("full:2+none", blocks=4))
    model.compile_blocks(backend=lambda graph, _: graphs.append(graph) or graph)
    assert worst_error(gradients(model, model(ids, targets=ids).loss), expected) < 1e-6
    assert ["checkpoint" in graph.code for graph in graphs] == [True, False]


def pooled(batches):
    """Stacks the gradients of several batches, and joins those of the decays to that of the matrix before them.

    A gradient of a few numbers is a few sums whose terms cancel. On one batch, its error in bf16 ranges from under 0.03
    to 0.15, in plain PyTorch as in our kernels, and so cannot tell the two apart.
    """
    joined = {name: torch.stack([batch[name] for batch in batches]).flatten() for name in batches[0]}
    for name in [name for name in joined if name.endswith((".step_bias", ".log_rate"))]:
        matrix = f"{name.rpartition('.')[0]}.controls.weight"
        joined[matrix] = torch.cat([joined[matrix], joined.pop(name)])
    return joined


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "packed"),
    [
        *((kind, False) for kind in MODELS),
        ("tnl", True),
        *(
            (kind, True)
            for kind in (
                "llama",
                "hgrn",
                "windowed",
                "delta",
                "kda",
                "mla",
                "mamba2",
                "gla",
                "mamba",
                "griffin",
                "s5",
                "rwkv",
            )
        ),
    ],
)
def test_the_fused_bf16_model_is_as_close_to_fp32_as_the_unfused_one(kind, packed):
    shape = ["model.hidden_size=256", "model.intermediate_size=704"]
    # Where q . k of a first token is near 0, the norm of its head would magnify rounding 1,000 times.
    if kind == "gla":
        shape.append("model.norm_eps=0.01")
    exact = small_model(*MODELS[kind], *shape).bfloat16().float()
    batches = torch.randint(384, (8 if kind == "delta" else 1, 2, 600))

    def losses_and_gradients(model):
        bounds = torch.tensor([0, 100, 600, 601, 1200], device=model.device) if packed else None
        losses = [model(ids, targets=ids.roll(1), cu_seqlens=bounds).loss for ids in batches.to(model.device)]
        found = [gradients(model, loss) for loss in losses]
        return torch.stack(losses), pooled(found) if kind == "delta" else found[0]

    (loss, expected), errors = losses_and_gradients(exact), []
    for fused in (False, True):
        model = small_model(*MODELS[kind], *shape, f"model.backend={'triton' if fused else 'torch'}")
        model.load_state_dict(copy.deepcopy(exact.state_dict()))
        model.to(DEVICE, torch.bfloat16)
        if fused:
            torch.compiler.reset()
            model.set_recompute("elementwise")
            model.compile_blocks()
        actual, found = losses_and_gradients(model)
        assert error(actual, loss) < 5e-3
        errors.append(worst_error(found, expected))
    assert errors[1] < 1.2 * errors[0]
    # Plain PyTorch in bf16 errs by 0.06 in KDA's decays, and by 0.11 where it picks other blocks than fp32 does.
    assert errors[1] < {"kda": 0.1, "sparse": 0.2}.get(kind, 0.05)


def train_and_export(text, folder, overrides):
    weights, _ = train(text, folder / "run", *overrides, "train.precision=bf16")
    export(folder / "run", folder / "export")  # which compares the logits of the export's own code with ours
    exported = load_pretrained(str(folder / "export"), device="cpu").model.state_dict()
    return weights, exported


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(3)
def test_each_learns_in_bf16_and_exports_its_weights(text, tmp_path, kind):
    [(weights, exported)] = run_ranks(1, train_and_export, text, tmp_path, MODELS[kind])
    assert column(tmp_path / "run", "val_loss")[-1] < column(tmp_path / "run", "loss")[0] - 1
    exported = from_llama_weights(exported, folder_architecture(tmp_path / "export")) if kind == "llama" else exported
    assert all(torch.equal(exported[name], weight) for name, weight in weights.items())
