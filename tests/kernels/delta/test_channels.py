"""The delta rule with a decay for each key channel (KDA) against its definition in fp64."""

import math
from functools import partial

import delta_cases
import interpreter
import pytest
import torch
from delta_cases import assert_right, cut_short_spans, errors, with_gate
from helpers import DEVICE, GPU, PATHS, bounds, error, slow

from tnl.kernels.delta.channel_launcher import TritonChannelPasses
from tnl.kernels.delta.forget_gate import ForgetGate
from tnl.kernels.delta.passes import Call
from tnl.kernels.delta.reference import recurrent_delta_rule
from tnl.kernels.delta.settings import Kept, empty_kept
from tnl.kernels.delta.step import delta_rule_step
from tnl.kernels.delta_rule import gated_delta_rule

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")
ALL_PATHS = pytest.mark.parametrize(("backend", "dtype"), PATHS)
BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])
FLOORS = pytest.mark.parametrize("floor", [-5.0, None])
random_inputs = partial(delta_cases.random_inputs, per_channel=True)


@BACKENDS
def test_each_channel_decays_before_a_key_reads_it(backend):
    k = torch.tensor([[1.0, 0.0], [0.6, 0.8]], device=DEVICE).view(1, 2, 1, 2)
    v = torch.tensor([10.0, 4.0], device=DEVICE).view(1, 2, 1, 1)
    log_decay = torch.tensor([math.log(0.5), 0], device=DEVICE).expand(1, 2, 1, 2)
    arguments = (torch.ones_like(k), k, v, log_decay, torch.ones(1, 2, 1, device=DEVICE), 1.0)
    for o, S in (gated_delta_rule(*arguments, None, True, backend=backend), recurrent_delta_rule(*arguments)):
        assert S.flatten().tolist() == pytest.approx([5.6, 0.8])  # The second key reads 3, and so writes 1.
        assert o.flatten().tolist() == pytest.approx([10, 6.4])


@ALL_PATHS
@pytest.mark.parametrize(("T", "slope"), [(1, 8), (63, 0), slow(64, 1e-4), slow(65, 8), slow(257, 1)])
def test_a_partial_last_chunk_is_right_at_any_decay(backend, dtype, T, slope):
    assert_right(random_inputs(T=T, dtype=dtype, slope=slope), backend=backend, scale=0.7)


@ALL_PATHS
@pytest.mark.parametrize("lowest", [-5, slow(-40), -math.inf])
def test_channels_that_forget_leave_those_beside_them_exact(backend, dtype, lowest):
    inputs = random_inputs(T=500 if GPU else 40, dtype=dtype)
    inputs.log_decay[..., 0::4] = lowest
    inputs.log_decay[..., 1::4] = 0
    inputs.log_decay[:, 3::7, :, 2::4] = lowest
    assert_right(inputs, backend=backend)


@ALL_PATHS
@pytest.mark.parametrize(("K", "V"), [(8, 8), slow(96, 96), slow(192, 192), slow(256, 128), slow(128, 64), (37, 35)])
def test_ordinary_head_sizes_are_right(backend, dtype, K, V):
    assert_right(random_inputs(T=200 if GPU else 18, K=K, V=V, dtype=dtype), backend=backend)


@ALL_PATHS
def test_value_heads_with_their_own_decays_share_key_heads_that_are_normalised_inside(backend, dtype):
    inputs = random_inputs(B=2, T=100 if GPU else 9, G=1, H=2, dtype=dtype, key_length=3)
    assert_right(inputs, backend=backend, normalize_qk=True, scale=0.25)


@ALL_PATHS
@FLOORS
def test_the_gate_is_computed_inside_and_its_parameters_get_gradients(backend, dtype, floor):
    """The gradient of `log_rate` is one sum of both signs for each head, so its relative error needs many heads."""
    heads = 32 if GPU else 2
    inputs, gate = with_gate(random_inputs(T=200 if GPU else 35, G=heads, H=heads, dtype=dtype), floor)
    assert_right(inputs, backend=backend, gate=gate, v_is_weighted=True)


@BACKENDS
@FLOORS
def test_a_logit_that_is_nan_reaches_the_outputs(backend, floor):
    inputs, gate = with_gate(random_inputs(T=4), floor)
    inputs.log_decay[0, 2, 0, 5] = torch.nan
    assert gated_delta_rule(*inputs[:5], backend=backend, gate=gate)[0][0, 2:].isnan().all()


@BACKENDS
def test_with_a_gate_only_its_logits_are_saved(backend):
    inputs, gate = with_gate(random_inputs(T=8, V=8, states=0), floor=-5.0)
    tokens, saved = [x.contiguous().requires_grad_() for x in inputs[:5]], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x), lambda x: x):
        gated_delta_rule(*tokens, backend=backend, gate=gate)
    assert {x.data_ptr() for x in saved if x.shape == (8, 1, 16)} == {tokens[i].data_ptr() for i in (0, 1, 3)}


@ALL_PATHS
@pytest.mark.parametrize("with_states", [slow(False), True])
def test_packed_documents_are_separate_wherever_spans_cut_them(monkeypatch, backend, dtype, with_states):
    cut_short_spans(monkeypatch)
    lengths = [1, 63, 0, 65, 7]
    inputs = random_inputs(T=sum(lengths), dtype=dtype, slope=0.01, states=len(lengths) if with_states else 0)
    assert_right(inputs, backend=backend, cu_seqlens=bounds(*lengths), output_final_state=with_states)


@ALL_PATHS
@pytest.mark.slow
@pytest.mark.parametrize("slow_channels", [0, 1])
def test_a_state_passes_through_many_spans_while_any_channel_keeps_it(monkeypatch, backend, dtype, slow_channels):
    """Without a slow channel, `fold_kernel` skips chunks."""
    cut_short_spans(monkeypatch)
    inputs = random_inputs(T=800 if GPU else 130, dtype=dtype, slope=3)
    inputs.log_decay[..., :slow_channels] = 0
    inputs.beta.mul_(0.1)
    assert_right(inputs, backend=backend)


@pytest.mark.slow
@BACKENDS
def test_erasing_can_carry_a_state_through_channels_that_all_forget(monkeypatch, backend):
    """Each key swaps the first two channels, and whichever one is then empty decays."""
    cut_short_spans(monkeypatch)
    q, k, v, log_decay, beta, state = random_inputs(T=200, slope=0)
    k.zero_()[..., :2] = 0.5**0.5
    log_decay[:, 0::2, :, 1:] = log_decay[:, 1::2, :, 0] = log_decay[..., 2:] = -7
    _, final = gated_delta_rule(q, k, 0 * v, log_decay, beta.fill_(2), 1.0, state, True, backend=backend)
    assert error(final[:, :, 0], state[:, :, 0]) < 1e-4


@pytest.mark.parametrize("size", [1e-12, slow(1e12)])
def test_bf16_meets_its_bound_at_the_floor_for_gradients_of_any_size(monkeypatch, size):
    """Without a GPU, the interpreter rounds as one does."""
    if not GPU:
        interpreter.compute_bf16_rightly(monkeypatch)
    inputs = random_inputs(T=2000 if GPU else 70, dtype=torch.bfloat16, **{} if GPU else {"G": 1, "H": 1})
    inputs.log_decay[..., 0::2], inputs.log_decay[..., 1::2] = -5, 0
    inputs.v.mul_(size)
    inputs.initial_state.mul_(size)
    assert_right(inputs, backend="triton")


@pytest.mark.parametrize(("lowest", "block"), [(-1, 64), (-5, 16), (-6, 8), (-50, 1)])
def test_in_bf16_decays_down_to_the_floor_take_blocks_of_16_tokens(monkeypatch, lowest, block):
    if not GPU:
        interpreter.compute_bf16_rightly(monkeypatch)
    q, k, v, log_decay, beta, _ = random_inputs(T=64, G=1, H=1, K=64, dtype=torch.bfloat16)
    call = Call(q[0], k[0], v[0], log_decay[0].fill_(lowest), beta[0], bounds(64), scale=1.0, normalize=False)
    kept = empty_kept(call.k, call.v, call.cu_seqlens, want_gradients=False)
    kept.chunks.copy_(torch.tensor([0, kept.gates.shape[3]]))
    passes = TritonChannelPasses(call, Kept(*(x[:1] for x in kept)), is_restored=True)
    assert 2 ** passes._levels.item() == min(block, kept.gates.shape[3])


def test_the_pytorch_path_is_exact_in_fp64():
    inputs, gate = with_gate(random_inputs(T=150, G=1, H=2, dtype=torch.float64, key_length=2), floor=None)
    assert max(errors(inputs, backend="torch", gate=gate, normalize_qk=True).values()) < 1e-12


@BACKENDS
def test_no_tokens_leave_the_state_as_it_is(backend):
    (*tokens, state), gate = with_gate(random_inputs(T=0), floor=-5.0)
    _, final = gated_delta_rule(*tokens, 1.0, state.requires_grad_(), True, backend=backend, gate=gate)
    assert torch.equal(final, state)
    assert torch.equal(torch.autograd.grad(final, state, final)[0], state)


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
@pytest.mark.parametrize("floor", [-5.0, None, "no gate"])
def test_steps_continue_a_sequence(backend, dtype, floor):
    inputs = random_inputs(B=2, T=2, G=1, H=2, K=24, V=40, dtype=dtype)
    (*tokens, state), gate = (inputs, None) if floor == "no gate" else with_gate(inputs, floor)
    expected = recurrent_delta_rule(*tokens, 0.5, state, gate=gate)
    outputs = []
    for overwrite, token in zip((False, True), zip(*(x.split(1, 1) for x in tokens))):
        o, state = delta_rule_step(*token, state, 0.5, backend, gate=gate, overwrite=overwrite)
        outputs.append(o)
    assert error(torch.cat(outputs, 1), expected[0]) < (5e-3 if dtype == torch.bfloat16 else 1e-5)
    assert error(state, expected[1]) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"log_decay": torch.ones(1, 8, 1, 16)}, "log_decay must be at most 0"),
        ({"log_decay": torch.zeros(1, 8, 1, 4)}, r"or \[1, 8, 1, 16\] on cpu, but is \[1, 8, 1, 4\]"),
        ({"gate": ForgetGate(torch.zeros(1), torch.zeros(16))}, r"gate.bias must be \[1, 16\]"),
        ({"gate": ForgetGate(torch.zeros(1), torch.zeros(1, 16), floor=5)}, "must be negative and finite, not 5"),
        ({"gate": ForgetGate(torch.zeros(1), torch.zeros(1, 16)), "log_decay": torch.zeros(1)}, "holds its logits"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = {key: x.cpu() for key, x in random_inputs(T=8, V=4)._asdict().items()}
    with pytest.raises(ValueError, match=message):
        gated_delta_rule(**arguments | changes)
