import pytest
import torch
from helpers import BOUND, DEVICE, PATHS, bounds, error, surrounded_by_nan
from interpreter import compute_bf16_rightly
from launches import launches_of

from tnl.kernels.selective.reference import recurrent_selective_scan
from tnl.kernels.selective_scan import CHUNKS, _forward, selective_scan

BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.fixture(autouse=True)
def short_chunks_in_the_interpreter(monkeypatch, request):
    if DEVICE.type == "cpu" and not {"whole_chunks"} & set(request.fixturenames):
        monkeypatch.setitem(CHUNKS, "triton", 32)


@pytest.fixture
def whole_chunks():
    """Keeps the chunks that a GPU has."""


def inputs(rows, T, d, N, dtype=torch.float32, slope=0.3):
    u, step, B, C = (surrounded_by_nan(rows, T, 1, width, dtype=dtype)[:, :, 0] for width in (d, d, N, N))
    A = -slope * (0.5 + torch.rand(d, N, device=DEVICE))
    tensors = {"u": u, "step": step.sigmoid_(), "A": A, "B": B, "C": C}
    return {name: x.requires_grad_() for name, x in tensors.items()}


def check(backend, dtype, rows=1, T=None, d=8, N=4, slope=0.3, lengths=None, states=True):
    """Compares every output and every gradient, one by one, with the fp64 loop."""
    cu_seqlens = bounds(*lengths) if lengths else None
    T, documents = (sum(lengths), len(lengths)) if lengths else (T, rows)
    ours = inputs(rows, T, d, N, dtype, slope)
    if states:
        ours["initial_state"] = torch.randn(documents, d, N, device=DEVICE, requires_grad=True)
    exact = {name: x.detach().double().requires_grad_() for name, x in ours.items()}
    actual = selective_scan(**ours, cu_seqlens=cu_seqlens, backend=backend)
    expected = recurrent_selective_scan(**exact, cu_seqlens=cu_seqlens)
    assert [x.dtype for x in actual] == [dtype, torch.float32]

    upstream = [torch.randn_like(x) for x in actual][: 1 + states]
    actual = (*actual, *torch.autograd.grad(actual[: len(upstream)], list(ours.values()), upstream))
    expected = (*expected, *torch.autograd.grad(expected[: len(upstream)], list(exact.values()), upstream))
    for name, a, b in zip(["y", "final_state", *ours], actual, expected):
        assert error(a, b) < BOUND[dtype], name


@pytest.mark.parametrize("T", [1, 31, 32, 33, 65])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_partial_chunks_match_the_loop(backend, dtype, T):
    check(backend, dtype, rows=2 if T < 32 else 1, T=T)


@pytest.mark.parametrize("slope", [0.0, 1e-4, 8.0, 200.0])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_states_carry_over_chunks_at_every_decay(backend, dtype, slope):
    check(backend, dtype, T=70 if DEVICE.type == "cpu" else 2048, slope=slope)


@pytest.mark.slow
@pytest.mark.parametrize(("T", "slope"), [(127, 0.0), (128, 8.0), (129, 200.0), (257, 1e-4), (257, 1.0)])
def test_the_running_sum_of_the_steps_gradient_stays_exact_over_whole_chunks(whole_chunks, T, slope):
    check("triton", torch.float32, T=T, slope=slope)


@BACKENDS
def test_a_state_that_grows_matches_the_loop_too(backend):
    check(backend, torch.float32, T=70, slope=-0.1)


@pytest.mark.parametrize(("d", "N"), [(1, 1), (150, 5), (40, 16), (3, 256)])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_any_size_matches_the_loop(backend, dtype, d, N):
    check(backend, dtype, T=7 if DEVICE.type == "cpu" else 300, d=d, N=N)


@pytest.mark.parametrize(("lengths", "states"), [((1, 63, 65, 7), False), ((0, 32, 0, 0, 3, 0), True)])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_packed_documents_match_the_loop(backend, dtype, lengths, states):
    check(backend, dtype, lengths=lengths, states=states, slope=0.01)


def test_bf16_meets_its_bound(monkeypatch):
    if DEVICE.type == "cpu":
        compute_bf16_rightly(monkeypatch)
    check("triton", torch.bfloat16, T=40)


def test_a_slow_decay_stays_exact_over_a_long_document():
    check("torch", torch.float32, T=3000, slope=1e-4)


@BACKENDS
def test_no_gradient_crosses_between_packed_documents(backend):
    lengths, tensors = (1, 9, 34, 7), inputs(1, 51, 4, 2, slope=0.0)
    y, _ = selective_scan(**tensors, cu_seqlens=bounds(*lengths), backend=backend)
    for gradient in torch.autograd.grad(y[:, 10:44].sum(), [tensors[name] for name in ("u", "step", "B", "C")]):
        assert [bool(part.any()) for part in gradient.split(lengths, 1)] == [False, False, True, False]


@BACKENDS
def test_no_tokens_leave_the_state_unchanged(backend):
    state = torch.randn(2, 8, 4, device=DEVICE)
    u, B = torch.empty(2, 0, 8, device=DEVICE), torch.empty(2, 0, 4, device=DEVICE)
    y, final = selective_scan(u, u, -state[0].abs(), B, B, state, backend=backend)
    assert y.shape == u.shape
    assert torch.equal(final, state)


@BACKENDS
def test_opcheck_passes(backend):
    u, step, A, B, C = (x.squeeze(0).detach().clone().requires_grad_() for x in inputs(1, 5, 4, 2).values())
    state = torch.randn(2, 4, 2, device=DEVICE, requires_grad=True)
    assert set(torch.library.opcheck(_forward, (u, step, A, B, C, state, bounds(2, 3), backend)).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"u": torch.zeros(8, 4)}, r"u must be floats \[rows, T, d\]"),
        ({"A": torch.zeros(3, 2)}, r"A must be \[4, 2\]"),
        ({"C": torch.zeros(1, 8, 3)}, r"C must be \[1, 8, 2\]"),
        ({"initial_state": torch.zeros(2, 4, 2)}, r"initial_state must be \[1, 4, 2\]"),
        ({"cu_seqlens": torch.tensor([0, 5])}, "rise from 0 to the number of tokens, 8"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        selective_scan(**{name: x.cpu() for name, x in inputs(1, 8, 4, 2).items()} | change)


def both_passes(tensors, dy):
    y, _ = selective_scan(**tensors, backend="triton")
    return [y, *torch.autograd.grad(y, list(tensors.values()), dy)]


def test_every_length_launches_the_same_kernels_under_the_device_of_its_inputs():
    def launches(T):
        tensors = inputs(1, T, 8, 4)
        return launches_of(lambda: both_passes(tensors, tensors["u"]))

    first, *others = map(launches, (1, 16, 97, 1024))
    assert {guards for _, _, guards in first} == {1}
    assert others == [first] * 3


def test_both_passes_allocate_under_six_tensors_beside_the_gradients(monkeypatch, whole_chunks):
    """It counts all that is ever allocated, which no peak can exceed."""
    monkeypatch.setattr("tnl.kernels.backend.triton_obstacle", lambda *_: None)
    tensors = {
        name: x.detach().contiguous().requires_grad_() for name, x in inputs(1, 2048, 2048, 16, torch.bfloat16).items()
    }
    with torch.profiler.profile(profile_memory=True) as profile:
        results = []
        launches_of(lambda: results.extend(both_passes(tensors, tensors["u"])))
    sizes = [max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events()]
    extra = sum(size for size in sizes if size > 0) - sum(gradient.nbytes for gradient in results[1:])
    assert 1 < extra / tensors["u"].nbytes < 6


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "T", "d"), [(17, 65_536, 2048), (70_000, 3, 32)], ids=["2^31", "65,535"])
def test_the_last_of_many_rows_equals_itself_alone(rows, T, d):
    x = torch.rand(rows, T, d, device=DEVICE, dtype=torch.bfloat16)
    A = -torch.rand(d, 16, device=DEVICE, requires_grad=True)
    lasts = []
    for own in (x, x[-1:]):
        u, step, B, C = (y.detach().requires_grad_() for y in (own, own, own[..., :16], own[..., 16:32]))
        y, du, d_step, _, dB, dC = both_passes({"u": u, "step": step, "A": A, "B": B, "C": C}, own)
        lasts.append([result[-1].clone() for result in (y, du, d_step, dB, dC)])
    assert all(map(torch.equal, *lasts))
