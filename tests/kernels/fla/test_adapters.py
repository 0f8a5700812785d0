"""Each adapter computes what flash-linear-attention documents, and on a GPU what fla-core computes on the same call."""

import inspect
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from helpers import BOUND, DEVICE, bounds, error

from tnl.kernels import fla as ours

LENGTHS = (1, 65, 7)
LAYER = {"layer_idx": 1, "num_layers": 3}
UNIT = {"use_qk_l2norm_in_kernel": True}
RAW_GATE = {"use_gate_in_kernel": True, "A_log": ..., "dt_bias": ...}
RAW_BETA = {"use_beta_sigmoid_in_kernel": True}
V_FIRST = {"state_v_first": True}
DELTA = {"g": ..., "beta": ...}
GROUPED = {"value_heads": 4}
DELTA_CASES = [
    DELTA | {"scale": 0.3},
    DELTA | UNIT | V_FIRST | GROUPED,
    DELTA | UNIT | RAW_GATE | RAW_BETA,
    DELTA | RAW_GATE | {"dt_bias": None} | RAW_BETA | {"allow_neg_eigval": True},
]
BOUNDED = DELTA | UNIT | RAW_GATE | {"lower_bound": -5.0}
# Each case has an op's options, where `...` stands for a random tensor.
CASES = {
    "chunk_lightning_attn": [LAYER, LAYER | {"scale": 0.3, "chunk_size": 32}],
    "fused_recurrent_lightning_attn": [LAYER],
    "chunk_simple_gla": [{}, {"g": ...} | V_FIRST, {"g_gamma": ..., "scale": 0.3, "cu_seqlens_cpu": ...}],
    "fused_recurrent_simple_gla": [{"g": ...}, {"g_gamma": ...} | V_FIRST],
    "chunk_gla": [{"g": ...}, {"g": ..., "scale": 0.3, "cu_seqlens_cpu": ...} | V_FIRST],
    "fused_recurrent_gla": [{}, {"gk": ...} | V_FIRST],
    "chunk_gated_delta_rule": [*DELTA_CASES, DELTA | {"chunk_size": 32, "disable_recompute": True}],
    "fused_recurrent_gated_delta_rule": [*DELTA_CASES, {}, DELTA | {"gk": ...}],
    "chunk_kda": [*DELTA_CASES, BOUNDED | {"safe_gate": True}, DELTA | {"use_gate_in_kernel": True}],
    "fused_recurrent_kda": [*DELTA_CASES, BOUNDED],
}
ALL = [pytest.param(name, case, id=f"{name}-{','.join(case)}") for name, cases in CASES.items() for case in cases]


def make_call(name, case, shape, dtype=torch.float32, K=16, V=8):
    """Returns the keywords of a call. `shape` is `rows`, `packed` or `step`."""
    case = dict(case)
    G, H = 2, case.pop("value_heads", 2)
    B, T = {"rows": (2, 70), "packed": (1, sum(LENGTHS)), "step": (3, 1)}[shape]
    channels = (K,) if name.endswith(("kda", "chunk_gla")) else ()
    cu_seqlens = bounds(*LENGTHS).long() if shape == "packed" else None

    def random(*sizes):
        return torch.randn(*sizes, device=DEVICE)

    def log_decay(*sizes):
        return F.logsigmoid(random(*sizes) + 2)

    k = random(B, T, G, K)
    state = random(B if cu_seqlens is None else len(LENGTHS), H, *((V, K) if "state_v_first" in case else (K, V)))
    tensors = {
        "g": (random if "use_gate_in_kernel" in case else log_decay)(B, T, H, *channels),
        "gk": log_decay(B, T, H, K),
        "g_gamma": log_decay(H),
        "beta": (random(B, T, H) if "use_beta_sigmoid_in_kernel" in case else random(B, T, H).sigmoid()).to(dtype),
        "A_log": random(H) / 2 - 1,
        "dt_bias": random(H, *channels).flatten(),
        "cu_seqlens_cpu": None if cu_seqlens is None else cu_seqlens.cpu(),
    }
    return {
        "q": random(B, T, G, K).to(dtype),
        "k": (k if "use_qk_l2norm_in_kernel" in case else F.normalize(k, dim=-1)).to(dtype),
        "v": random(B, T, H, V).to(dtype),
        "initial_state": state,
        "output_final_state": True,
        "cu_seqlens": cu_seqlens,
    } | {key: tensors[key] if value is ... else value for key, value in case.items()}


def by_definition(name, q, k, v, initial_state, cu_seqlens, **options):
    """Follows fla's documentation of the op `name`, token by token."""
    (B, T, H, _), K = v.shape, k.shape[3]
    g = torch.zeros(B, T, H, K, dtype=v.dtype, device=DEVICE)
    if "layer_idx" in options:
        g = g - (8 * torch.arange(H, device=DEVICE) / H * (1 - options["layer_idx"] / options["num_layers"]))[:, None]
    if "g_gamma" in options:
        g = g + options["g_gamma"][:, None]
    if "g" in options:
        g = g + options["g"].view(B, T, H, -1)
    if options.get("use_gate_in_kernel"):
        g = g if options.get("dt_bias") is None else g + options["dt_bias"].view(H, -1)
        rate = options["A_log"].exp()[:, None] if "A_log" in options else 1
        g = options["lower_bound"] * torch.sigmoid(rate * g) if "lower_bound" in options else -rate * F.softplus(g)
    g = g + options.get("gk", 0)
    beta = options.get("beta", v.new_ones(B, T, H))
    if options.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if options.get("allow_neg_eigval") else 1)
    if options.get("use_qk_l2norm_in_kernel"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(H // x.shape[2], 2) for x in (q * options.get("scale", K**-0.5), k))

    tokens = list(zip(*(x.flatten(0, 1) for x in (q, k, v, g.exp(), beta))))
    documents = pairwise(range(0, B * T + 1, T) if cu_seqlens is None else cu_seqlens.tolist())
    outputs, finals = [], []
    for (start, end), S in zip(documents, initial_state.mT if "state_v_first" in options else initial_state):
        for q_t, k_t, v_t, a_t, beta_t in tokens[start:end]:
            S = a_t[..., None] * S
            if name.endswith(("delta_rule", "kda")):
                v_t = beta_t[:, None] * (v_t - (k_t[:, None] @ S)[:, 0])
            S = S + k_t[..., None] * v_t[:, None]
            outputs.append((q_t[:, None] @ S)[:, 0])
        finals.append(S.mT if "state_v_first" in options else S)
    return torch.stack(outputs).view(v.shape), torch.stack(finals)


def results(op, call, with_gradients, dtype=None):
    """Returns the outputs, the final states and the inputs' gradients. fla has none for `g_gamma`."""
    leaves = {
        key: x.detach().to(dtype or x.dtype).requires_grad_(with_gradients and key != "g_gamma")
        for key, x in call.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    found = dict(zip(["o", "final"], op(**call | leaves)))
    if with_gradients:
        generator = torch.Generator().manual_seed(0)
        upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in found.values()]
        torch.autograd.backward(list(found.values()), upstream)
        found |= {f"d_{key}": x.grad for key, x in leaves.items() if x.requires_grad}
    return found


def defined_results(name, call, with_gradients):
    return results(lambda **keywords: by_definition(name, **keywords), call, with_gradients, torch.float64)


@pytest.mark.parametrize(("name", "case"), ALL)
def test_it_computes_what_fla_documents(name, case):
    for shape in ("packed", "step"):
        call = make_call(name, case, shape)
        actual = results(getattr(ours, name), call, with_gradients=shape != "step")
        for key, expected in defined_results(name, call, with_gradients=shape != "step").items():
            assert error(actual[key], expected) < BOUND[torch.float32], (shape, key)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["rows", "packed", "step"])
@pytest.mark.parametrize(("name", "case"), ALL)
def test_it_matches_fla_core_on_the_same_call(name, case, shape):
    """Both sides round to bf16, so they may differ by our bound plus fla's own distance from the definition."""
    theirs = getattr(pytest.importorskip("fla.ops"), name)
    with_gradients = shape != "step" and name not in ("fused_recurrent_gated_delta_rule", "fused_recurrent_kda")
    call = make_call(name, case, shape, torch.bfloat16, K=128, V=64)
    actual = results(getattr(ours, name), call, with_gradients)
    try:
        expected = results(theirs, call, with_gradients)
    except RuntimeError as refusal:  # fla refuses one backward pass that some Tritons miscompile on Hopper.
        if "Please upgrade Triton" not in str(refusal):
            raise
        recurrent = getattr(pytest.importorskip("fla.ops"), name.replace("chunk_", "fused_recurrent_"))
        expected = results(recurrent, call, with_gradients) | results(theirs, call, with_gradients=False)
    for key, exact in defined_results(name, call, with_gradients).items():
        assert (actual[key].dtype, actual[key].shape) == (expected[key].dtype, expected[key].shape), key
        # The gradients of these two are sums over all tokens, whose terms cancel.
        ours_at_most = BOUND[torch.bfloat16] * (8 if key in ("d_A_log", "d_dt_bias") else 2)
        theirs_off = error(expected[key], exact)
        assert theirs_off < 0.1, f"fla computes another {key}"
        assert error(actual[key], expected[key]) < ours_at_most + theirs_off, key


@pytest.mark.parametrize("name", [name for name in ours.__all__ if not name.endswith("gdn")])
def test_the_positional_arguments_and_their_defaults_are_fla_cores(name):
    def positional(op):
        parameters = inspect.signature(op).parameters.values()
        return [(x.name, x.default) for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(ours, name)) == positional(getattr(pytest.importorskip("fla.ops"), name))


@pytest.mark.parametrize("name", CASES)
def test_there_is_no_state_unless_it_is_asked_for_and_one_token_has_gradients(name):
    call = make_call(name, CASES[name][0], "step") | {"output_final_state": False}
    o, final = getattr(ours, name)(**call | {"q": call["q"].requires_grad_()})
    assert final is None and o.requires_grad
    with torch.no_grad():
        before = call["initial_state"].clone()
        assert getattr(ours, name)(**call)[1] is None
    assert torch.equal(call["initial_state"], before)


@pytest.mark.parametrize(
    ("name", "change", "kind", "message"),
    [
        ("fused_recurrent_lightning_attn", {"reverse": True}, NotImplementedError, "`reverse`"),
        ("fused_recurrent_simple_gla", {"out": torch.zeros(1)}, NotImplementedError, "`out`"),
        ("fused_recurrent_gla", {"gv": torch.zeros(1)}, NotImplementedError, "`gv`"),
        ("chunk_gla", {"return_intermediate_states": True}, NotImplementedError, "`return_intermediate_states`"),
        ("chunk_gated_delta_rule", {"cp_context": object()}, NotImplementedError, "`cp_context`"),
        ("chunk_gated_delta_rule", {"use_graph": True}, NotImplementedError, "`use_graph`"),
        ("chunk_gated_delta_rule", {"head_first": True}, TypeError, "head_first"),
        ("chunk_gated_delta_rule", {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
        ("chunk_gated_delta_rule", {"use_gate_in_kernel": True}, ValueError, "needs g and A_log"),
        ("chunk_kda", {"safe_gate": True, "use_gate_in_kernel": True}, ValueError, "needs a lower_bound"),
        ("chunk_gla", {"g": torch.zeros(2, 70, 2, device=DEVICE)}, ValueError, r"g must be \[2, 70, 2, 16\]"),
        ("fused_recurrent_simple_gla", {"g_gamma": torch.zeros(2)}, ValueError, "either g or g_gamma"),
        ("chunk_lightning_attn", {"layer_idx": 4}, ValueError, "from 0 to num_layers"),
    ],
)
def test_what_we_do_not_compute_is_an_error(name, change, kind, message):
    with pytest.raises(kind, match=message):
        getattr(ours, name)(**make_call(name, CASES[name][0], "rows") | change)
