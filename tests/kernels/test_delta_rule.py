"""The gated delta rule against its definition in fp64: outputs, states and each gradient on its own."""

import math

import pytest
import torch
import torch.nn.functional as F
from delta_cases import assert_right, cut_short_spans, errors, random_inputs
from helpers import DEVICE, GPU, PATHS, bounds, error

from tnl.kernels.delta.reference import recurrent_delta_rule
from tnl.kernels.delta.step import delta_rule_step
from tnl.kernels.delta_rule import gated_delta_rule

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")
ALL_PATHS = pytest.mark.parametrize(("backend", "dtype"), PATHS)
BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


@BACKENDS
def test_a_key_replaces_its_old_value_and_decays_the_others(backend):
    first, second = torch.eye(2, device=DEVICE)
    k = torch.stack([first, second, first]).view(1, 3, 1, 2)
    v = torch.tensor([3.0, 5.0, 7.0], device=DEVICE).view(1, 3, 1, 1)
    beta = torch.tensor([1.0, 0.5, 1.0], device=DEVICE).view(1, 3, 1)
    halving = torch.tensor([math.log(0.5)], device=DEVICE)
    arguments = (torch.ones_like(k), k, v, halving, beta, 2.0)
    for o, S in (gated_delta_rule(*arguments, None, True, backend=backend), recurrent_delta_rule(*arguments)):
        assert o.flatten().tolist() == pytest.approx([6, 8, 16.5])
        assert S.flatten().tolist() == pytest.approx([7, 1.25])


@ALL_PATHS
@pytest.mark.parametrize(("T", "slope"), [(1, 8), (63, 0), (64, 1e-4), (65, 8), (257, 1)])
def test_a_partial_last_chunk_is_right_at_any_decay(backend, dtype, T, slope):
    assert_right(random_inputs(T=T, dtype=dtype, slope=slope), backend=backend, scale=0.7)


@ALL_PATHS
@pytest.mark.parametrize(("K", "V"), [(8, 8), (96, 96), (192, 192), (256, 128), (128, 64), (5, 3)])
def test_ordinary_head_sizes_are_right(backend, dtype, K, V):
    assert_right(random_inputs(T=200 if GPU else 18, K=K, V=V, dtype=dtype), backend=backend)


@ALL_PATHS
@pytest.mark.parametrize(("G", "normalize"), [(2, False), (2, True), (4, True)])
def test_value_heads_share_key_heads_which_may_be_normalised_inside(backend, dtype, G, normalize):
    inputs = random_inputs(T=40, G=G, H=4, dtype=dtype, key_length=3 if normalize else 1)
    assert_right(inputs, backend=backend, normalize_qk=normalize, scale=0.25)


@ALL_PATHS
@pytest.mark.parametrize("with_states", [False, True])
@pytest.mark.parametrize("lengths", [[1, 63, 0, 65, 7], [0, 5, 190, 0, 38, 0]])
def test_packed_documents_are_separate_wherever_spans_cut_them(monkeypatch, backend, dtype, lengths, with_states):
    cut_short_spans(monkeypatch)
    inputs = random_inputs(T=sum(lengths), dtype=dtype, slope=0.01, states=len(lengths) if with_states else 0)
    assert_right(inputs, backend=backend, cu_seqlens=bounds(*lengths), output_final_state=with_states)


@BACKENDS
def test_nothing_crosses_from_one_document_to_the_next(backend):
    q, k, v, *others = random_inputs(T=70, slope=0, states=0)
    v[:, :40] = torch.nan
    leaves = [x.requires_grad_() for x in (q, k, v, *others[:2])]
    o, _ = gated_delta_rule(*leaves, cu_seqlens=bounds(40, 30), backend=backend)
    assert all(x[:, 40:].isfinite().all() for x in (o, *torch.autograd.grad(o.sum(), leaves)))


@ALL_PATHS
@pytest.mark.parametrize("slope", [0, 6])
def test_a_state_passes_through_many_spans_or_decays_within_them(monkeypatch, backend, dtype, slope):
    """Keys of 48 values leave much of the state that enters a span. The fast decay lets `fold_kernel` skip chunks."""
    cut_short_spans(monkeypatch)
    assert_right(random_inputs(T=400 if GPU or slope else 150, K=48, dtype=dtype, slope=slope), backend=backend)


@ALL_PATHS
def test_rows_of_a_batch_are_documents(backend, dtype):
    assert_right(random_inputs(B=3, T=100 if GPU else 20, dtype=dtype), backend=backend)


@ALL_PATHS
def test_slow_decays_stay_exact_beside_resets(monkeypatch, backend, dtype):
    cut_short_spans(monkeypatch)
    inputs = random_inputs(T=130, dtype=dtype, slope=1e-3)
    inputs.log_decay[:, [3, 4, 5, 40, 64]] = -torch.inf
    assert_right(inputs, backend=backend)


@ALL_PATHS
def test_nearly_equal_keys_without_decay_are_the_hardest_case(backend, dtype):
    inputs = random_inputs(T=256 if GPU else 64, K=128, dtype=dtype, slope=0, states=0)
    for x in (inputs.q, inputs.k):
        x.copy_(F.normalize(torch.randn(x.shape) + 3, dim=-1))
    inputs.beta.pow_(0.05)
    assert max(errors(inputs, backend=backend).values()) < (3e-2 if dtype == torch.bfloat16 else 1e-5)


@BACKENDS
def test_beta_may_reach_2_and_keys_may_be_short_or_zero(backend):
    inputs = random_inputs(T=50)
    inputs.beta.mul_(2)[:, 7] = 2
    inputs.k.mul_(torch.rand_like(inputs.beta)[..., None])[:, 9] = 0
    assert_right(inputs, backend=backend)
    assert_right(inputs, backend=backend, normalize_qk=True)


@BACKENDS
def test_a_decay_for_each_head_has_a_gradient_and_fp16_is_taken(backend):
    inputs = random_inputs(T=20, H=2, dtype=torch.float16)
    found = errors(inputs._replace(log_decay=inputs.log_decay[0, 0]), backend=backend)
    assert max(found.values()) < (5e-3 if GPU else 1e-3)  # a GPU multiplies in TF32


def test_the_pytorch_path_is_exact_in_fp64():
    inputs = random_inputs(T=150, G=1, H=2, dtype=torch.float64, key_length=2)
    assert max(errors(inputs, backend="torch", normalize_qk=True).values()) < 1e-12


@BACKENDS
def test_no_tokens_leave_the_state_as_it_is(backend):
    q, k, v, log_decay, beta, state = random_inputs(T=0)
    o, final = gated_delta_rule(q, k, v, log_decay, beta, 1.0, state.requires_grad_(), True, backend=backend)
    assert o.shape == v.shape
    assert torch.equal(final, state)
    assert torch.equal(torch.autograd.grad(final, state, final)[0], state)


@ALL_PATHS
@pytest.mark.parametrize("normalize", [False, True])
def test_steps_continue_a_sequence_and_leave_the_old_state(backend, dtype, normalize):
    *tokens, state = random_inputs(B=2, T=3, G=1, H=2, K=24, V=40, dtype=dtype, key_length=3 if normalize else 1)
    expected = recurrent_delta_rule(*tokens, 0.5, state, normalize_qk=normalize)
    first, before = state, state.clone()
    outputs = []
    for token in zip(*(x.split(1, 1) for x in tokens)):
        o, state = delta_rule_step(*token, state, 0.5, backend, normalize_qk=normalize)
        outputs.append(o)
    assert error(torch.cat(outputs, 1), expected[0]) < (5e-3 if dtype == torch.bfloat16 else 1e-5)
    assert error(state, expected[1]) < 1e-5
    assert torch.equal(first, before)


def test_a_step_refuses_several_tokens_and_gradients():
    with pytest.raises(ValueError, match="one token of each sequence, not 2"):
        delta_rule_step(*random_inputs(T=2))
    *tokens, state = random_inputs(T=1)
    with pytest.raises(ValueError, match="has no gradients"):
        delta_rule_step(*tokens, state.requires_grad_())


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda x: x[0], r"q and k must be \[B, T, G, K\]"),
        ("v", lambda x: x[:, :, :3], "3 heads of v must be a multiple of the 2 heads"),
        ("v", lambda x: x.double(), "must share one of"),
        ("k", lambda x: 2 * x, "one has 2. Normalise them, or pass normalize_qk=True"),
        ("log_decay", lambda x: x[..., :2], r"log_decay must be \[4\] or \[1, 8, 4\] or \[1, 8, 4, 16\]"),
        ("log_decay", lambda x: -x, "at most 0"),
        ("log_decay", lambda x: x * torch.nan, "not NaN"),
        ("beta", lambda x: x[..., None], r"beta must be \[1, 8, 4\]"),
        ("beta", lambda x: x - 1, "Take its sigmoid"),
        ("initial_state", lambda x: x[:, :2], r"initial_state must be \[N, H, K, V\]"),
        ("cu_seqlens", lambda _: torch.tensor([0, 5]), "must rise from 0 to the number of tokens, 8"),
        ("scale", lambda _: torch.ones((), requires_grad=True), "scale gets no gradient"),
    ],
)
def test_bad_input_is_named(name, spoil, message):
    arguments = {key: x.cpu() for key, x in random_inputs(T=8, G=2, H=4)._asdict().items()}
    with pytest.raises(ValueError, match=message):
        gated_delta_rule(**arguments | {name: spoil(arguments.get(name))})


def test_triton_refuses_heads_beyond_its_tiles():
    with pytest.raises(ValueError, match=r"up to 256, not 264 and 16\. Use backend='torch'"):
        gated_delta_rule(*random_inputs(T=1, K=264)[:5], backend="triton")
