import pytest
import torch
import torch.nn.functional as F
from helpers import BOUND, DEVICE, PATHS, bounds, error, slow, surrounded_by_nan
from hypothesis import given, settings
from hypothesis import strategies as st

from tnl.kernels.attention import lightning_attention, silu_lightning_attention
from tnl.kernels.lightning.reference import recurrent_attention
from tnl.kernels.lightning.settings import SHAPES, tile_shape

SLOPES = (0.0, 1e-4, 1.0, 8.0)
HEAD_SIZES = [(8, 8), (96, 96), (192, 192), (256, 128), (128, 64), (128, 128), (64, 64), (5, 19)]
WITH_EMPTY_ONES = (0, 64, 0, 0, 200, 3, 0)  # lengths of documents
DECAYS = ["fixed", "per_token", "per_channel"]


def check(backend, dtype, decay="fixed", B=1, T=None, K=32, V=32, slopes=SLOPES, lengths=None, states=True, scale=1.0,
          silu=False, resets=0.0):  # fmt: skip
    """Compares every output and every gradient, one by one, with the fp64 recurrence."""
    H, cu_seqlens = len(slopes), bounds(*lengths) if lengths else None
    T, N = (sum(lengths), len(lengths)) if lengths else (T, B)
    shapes = {"qkv": (3 * H, K)} if silu else {"q": (H, K), "k": (H, K), "v": (H, V)}
    ours = {name: surrounded_by_nan(B, T, *shape, dtype=dtype).requires_grad_() for name, shape in shapes.items()}
    if states:
        ours["initial_state"] = torch.randn(N, H, K, V, device=DEVICE, requires_grad=True)
    log_decay, options = -torch.tensor(slopes, device=DEVICE), {"cu_seqlens": cu_seqlens}
    if decay in ("per_token", "per_channel"):
        factors = 0.5 + torch.rand(B, T, H, K, device=DEVICE)
        log_decay = log_decay * factors[..., 0] if decay == "per_token" else log_decay[:, None] * factors
        log_decay[torch.rand_like(log_decay) < resets] = -torch.inf
    (options if decay == "fixed" else ours)["log_decay"] = log_decay.requires_grad_(decay != "fixed")
    exact = {name: x.detach().double().requires_grad_() for name, x in ours.items()}

    if silu:
        actual = silu_lightning_attention(**ours, **options, output_final_state=states, backend=backend)
        rest = {name: x for name, x in exact.items() if name != "qkv"}
        expected = recurrent_attention(*F.silu(exact["qkv"]).chunk(3, 2), **rest, **options)
    else:
        actual = lightning_attention(**ours, **options, scale=scale, output_final_state=states, backend=backend)
        expected = recurrent_attention(**exact, **options, scale=scale)
    assert actual[0].dtype == dtype
    assert actual[1].dtype == torch.float32 if states else actual[1] is None

    count = 2 if states else 1
    upstream = [surrounded_by_nan(B, T, H, V, dtype=dtype), torch.randn(N, H, K, V, device=DEVICE)][:count]
    names = ["o", "final_state"][:count] + [f"d_{name}" for name in ours]
    actual = (*actual[:count], *torch.autograd.grad(actual[:count], list(ours.values()), upstream))
    expected = (*expected[:count], *torch.autograd.grad(expected[:count], list(exact.values()), upstream))
    for name, a, b in zip(names, actual, expected):
        parts = zip(a.chunk(3, 2), b.chunk(3, 2)) if name == "d_qkv" else [(a, b)]
        for part, (x, y) in enumerate(parts):
            assert error(x, y) < BOUND[dtype], (name, part)


@pytest.mark.parametrize("T", [1, 63, 64, 65, 257])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.sampled(2)
def test_partial_chunks_match_the_recurrence(backend, dtype, decay, T):
    check(backend, dtype, decay, B=2 if T < 100 else 1, T=T, scale=0.5)


@pytest.mark.parametrize("slope", SLOPES)
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.sampled(2)
def test_states_carry_over_many_spans_at_every_decay(backend, dtype, decay, slope):
    check(backend, dtype, decay, T=200 if DEVICE.type == "cpu" else 2048, slopes=[slope])


@pytest.mark.parametrize("resets", [0.02, 0.7])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
@pytest.mark.parametrize("decay", DECAYS[1:])
def test_resets_leave_the_small_decays_beside_them_exact(backend, dtype, decay, resets):
    check(backend, dtype, decay, T=200, slopes=[1e-3], resets=resets)


@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_decay_per_head_can_be_learned(backend, silu):
    check(backend, torch.float32, "learned", lengths=(90, 40), slopes=[0.01, 0.5], silu=silu)


@pytest.mark.parametrize(("K", "V"), [slow(K, V) if K in (96, 192) else (K, V) for K, V in HEAD_SIZES])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.sampled(2)
def test_ordinary_head_sizes_match_the_recurrence(backend, dtype, decay, K, V):
    check(backend, dtype, decay, T=34 if DEVICE.type == "cpu" else 700, K=K, V=V, slopes=[0.01])


@pytest.mark.parametrize(
    ("lengths", "states"),
    [((1, 63, 65, 7), False), ((1, 63, 65, 7), True), slow(WITH_EMPTY_ONES, False), (WITH_EMPTY_ONES, True)],
)
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.sampled(2)
def test_packed_documents_match_the_recurrence(backend, dtype, decay, lengths, states):
    check(backend, dtype, decay, lengths=lengths, slopes=[0.0, 0.05], states=states)


@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_fused_silu_matches_the_recurrence(backend, dtype, states):
    size = 32 if DEVICE.type == "cpu" else 128
    check(backend, dtype, lengths=(150, 9, 70), K=size, V=size, slopes=[0.0, 0.05], states=states, silu=True)


@pytest.mark.parametrize("backend", ["torch", slow("triton")])
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.integers(0, 150), min_size=1, max_size=4).filter(sum),
    slope=st.sampled_from([0.0, 1e-3, 0.1, 3.0]),
    states=st.booleans(),
    scale=st.sampled_from([1.0, 0.3]),
    decay=st.sampled_from(DECAYS),
    shape=st.sampled_from([(32, 32), (5, 19)]),
)
def test_any_packing_matches_the_recurrence(backend, lengths, slope, states, scale, decay, shape):
    check(
        backend,
        torch.float32,
        decay,
        K=shape[0],
        V=shape[1],
        lengths=lengths,
        slopes=[slope],
        states=states,
        scale=scale,
    )


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_nothing_crosses_between_packed_documents(backend, dtype, decay):
    lengths, head = (1, 63, 65, 7), torch.zeros(1, device=DEVICE)
    log_decay = head.expand({"fixed": (1,), "per_token": (1, 136, 1), "per_channel": (1, 136, 1, 32)}[decay])
    qkv = [torch.randn(1, sum(lengths), 1, 32, device=DEVICE, dtype=dtype, requires_grad=True) for _ in range(3)]
    o, _ = lightning_attention(*qkv, log_decay, cu_seqlens=bounds(*lengths), backend=backend)
    for packed, *alone in zip(*(x.split(lengths, 1) for x in (o, *qkv))):
        assert error(packed, lightning_attention(*alone, head, backend=backend)[0]) < BOUND[dtype]
    for gradient in torch.autograd.grad(o[:, 64:129].sum(), qkv):
        assert [bool(part.any()) for part in gradient.split(lengths, 1)] == [False, False, True, False]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_head_with_no_memory_sees_only_its_own_token(backend):
    check(backend, torch.float32, T=100, slopes=[torch.inf])


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("decay_shape", [(1,), (1, 200, 1, 16)])
def test_fp16_survives_a_state_beyond_its_range(backend, decay_shape):
    q, k = (torch.full((1, 200, 1, 16), x, device=DEVICE, dtype=torch.float16) for x in (2**-10, 32.0))
    log_decay = torch.zeros(decay_shape, device=DEVICE)
    o, state = lightning_attention(q, k, k, log_decay, output_final_state=True, backend=backend)
    assert state.unique().tolist() == [200 * 1024]
    assert o[0, :, 0, 0].tolist() == [16 * t for t in range(1, 201)]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_loss_on_the_final_state_alone_has_gradients(backend):
    q, k, v = (torch.randn(1, 70, 1, 32, device=DEVICE, requires_grad=True) for _ in range(3))
    log_decay = torch.tensor([-0.1], device=DEVICE)
    _, state = lightning_attention(q, k, v, log_decay, output_final_state=True, backend=backend)
    expected = torch.autograd.grad(recurrent_attention(q, k, v, log_decay)[1].sum(), k)[0]
    assert error(torch.autograd.grad(state.sum(), k)[0], expected) < 1e-5


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("decay_shape", [(1,), (2, 0, 1, 32)])
def test_no_tokens_leave_the_state_unchanged(backend, decay_shape):
    x, state = torch.empty(2, 0, 1, 32, device=DEVICE), torch.randn(2, 1, 32, 32, device=DEVICE)
    o, final = lightning_attention(x, x, x, -torch.ones(decay_shape, device=DEVICE), 1.0, state, True, backend=backend)
    assert o.shape == x.shape
    assert torch.equal(final, state)


def test_autocast_does_not_lower_the_precision():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check("torch", torch.float32, T=100)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.zeros(1, 8, 2, 5)}, "q and k must be"),
        ({"v": torch.zeros(1, 8, 2, 4).half()}, "must share one of"),
        ({"v": torch.zeros(1, 8, 2, 4, device="meta")}, "on one device"),
        ({"log_decay": torch.zeros(3)}, r"must be \[H\] = \[2\], \[B, T, H\]"),
        ({"log_decay": torch.tensor([0.5, -1])}, "pass -s"),
        ({"log_decay": torch.tensor([torch.nan, -1])}, "not NaN"),
        ({"initial_state": torch.zeros(2, 2, 4, 4)}, r"\[1, 2, 4, 4\]"),
        ({"cu_seqlens": torch.tensor([0, 5])}, "rise from 0 to the number of tokens, 8"),
        ({"cu_seqlens": torch.tensor([0, 6, 4, 8])}, "must rise"),
        ({"cu_seqlens": torch.tensor([0.0, 8.0])}, "int32 or int64"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    x = torch.zeros(1, 8, 2, 4)
    with pytest.raises(ValueError, match=message):
        lightning_attention(**{"q": x, "k": x, "v": x, "log_decay": torch.zeros(2)} | change)


def test_these_tests_cover_every_tile_shape():
    assert {tile_shape(K, V) for K, V in [*HEAD_SIZES, (32, 32)]} == set(SHAPES)


@pytest.mark.parametrize("decay", DECAYS[:2])
@pytest.mark.parametrize(("K", "V"), [(24, 8), (8, 40)])
def test_sizes_between_the_tile_shapes_run_in_the_next_one(decay, K, V):
    check("triton", torch.float32, decay, T=40, K=K, V=V, slopes=[0.01])
