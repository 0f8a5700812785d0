"""Every option of a model. Both the run config and `TnlConfig` are built on this, and the mixers read it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..common.options import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    Allowed,
    OnResume,
    at_least,
    between,
    keys_of,
    one_of,
    option,
)

# Most options define the function that the weights belong to. The others only choose how it is computed.
defining = partial(option, on_resume=OnResume.REFUSED)
# These set how far attention reaches, and change no weight's shape or role. A branch or a fine-tune may change them.
of_context = partial(option, on_resume=OnResume.IN_BRANCH)
LAYERS = Allowed("positive and at most 4,096", lambda x: 0 < x <= 4096)
SIZE = between(1, 4096)
TAPS = Allowed("0, or from 2 to 8", lambda x: x == 0 or 2 <= x <= 8)
PICKS = Allowed("a multiple of 4, up to 128", lambda x: 0 < x <= 128 and x % 4 == 0)
FLOOR = Allowed("negative, and at least -100", lambda x: -100 <= x < 0)
ROTATED = Allowed("a model.rotary_fraction above 0", lambda config: config.model.rotary_fraction > 0)
STRETCHED = Allowed("a model.rope_factor above 1", lambda config: config.model.rope_factor > 1)
EXPERTS = Allowed("model.experts", lambda config: config.model.experts > 0)
of_experts = partial(defining, needs=EXPERTS)
of_balancing = partial(option, on_resume=OnResume.IN_BRANCH, needs=EXPERTS)


class ExpertSettings(NamedTuple):
    """The options of a mixture of experts whose defaults follow from other options."""

    size: int
    router: str
    normalize: bool
    shared_gate: bool
    dense_layers: int
    balance_rate: float


@dataclass
class Architecture:
    # The shape
    hidden_size: int = defining(128, "The width, d", POSITIVE)
    num_hidden_layers: int = defining(4, "The number of blocks", LAYERS)
    num_attention_heads: int = defining(4, "The number of heads, which must divide the width", POSITIVE)
    intermediate_size: int = defining(384, "The feed-forward layer's width", POSITIVE)
    vocab_size: int | None = defining(None, "By default the tokenizer's, padded to a multiple of 128", POSITIVE)

    # The block
    mixers: list[str] = defining(
        ["linear"],
        "Token mixers, repeated over the layers: files of model/mixers/, or your own as my_package.MyMixer",
        example="[linear,softmax]",
    )
    feed_forward: str = defining("glu", "The feed-forward layer: glu, or your own as my_package.MyLayer")
    options: dict[str, Any] = defining({}, "The keys that those classes declare, each set as model.options.NAME")
    glu_activation: str = defining("none", "The GLU's activation: none is SGLU, silu SwiGLU", one_of("none", "silu"))
    norm: str = defining("simple", "The RMS norm: rms has weights, and simple has none", one_of("simple", "rms"))
    norm_eps: float = defining(1e-6, "The norms' epsilon", POSITIVE)
    short_conv: int = defining(0, "The taps of a causal convolution on each sublayer's normed input. 0 is none", TAPS)

    # A mixture of experts, which replaces the feed-forward layer
    experts: int = defining(0, "The experts that a layer chooses from. 0 is a dense model", between(0, 1024))
    active_experts: int = of_experts(2, "The experts that each token chooses", between(1, 32))
    shared_experts: int = of_experts(1, "Further experts, which every token uses", between(0, 32))
    expert_size: int | None = of_experts(
        None, "An expert's width. By default the chosen and shared ones add up to about intermediate_size", POSITIVE
    )
    router: str | None = of_experts(
        None, "The experts' scores. By default sigmoid, and softmax beside a delta mixer", one_of("sigmoid", "softmax")
    )
    normalize_routing: bool | None = of_experts(
        None, "Divide the chosen experts' scores by their sum. By default, if there are several"
    )
    routed_scale: float = of_experts(1.0, "Multiplies the chosen experts' weights", POSITIVE)
    shared_gate: bool | None = of_experts(
        None, "Multiply the shared experts' output by sigmoid(x w). By default, with a softmax router"
    )
    dense_layers: int | None = of_experts(
        None, "The first layers, which have no experts. By default 1, and 0 with a softmax router", NOT_NEGATIVE
    )
    balance_rate: float | None = of_balancing(
        None, "The balancing bias's change in a step. By default 0.001, and 0 with a softmax router", FRACTION
    )
    balance_loss: float = of_balancing(0.01, "The weight of each layer's balancing loss", FRACTION)

    # The embedding and the initial weights
    scale_embedding: bool = defining(True, "Multiply the embedding by sqrt(d)")
    tie_word_embeddings: bool = defining(True, "The head shares the embedding's weights")
    initializer_range: float = defining(0.02, "The standard deviation of the initial weights", POSITIVE)
    embedding_std: float | None = defining(None, "Replaces initializer_range for the embedding and the head", POSITIVE)
    output_std: float | None = defining(
        None, "Replaces initializer_range for the last matrix of each sublayer", NOT_NEGATIVE
    )
    base_width: int | None = defining(
        None, "The width at which the learning rate and initial weights were tuned. Others scale them by muP", POSITIVE
    )
    base_layers: int | None = defining(
        None, "The depth at which the learning rate was tuned. Others scale each sublayer's output by CompleteP", LAYERS
    )

    # Lightning Attention
    decay: str = defining(
        "fixed",
        "learned multiplies each slope by exp(offset), and per_token also by softplus(x W) / ln 2",
        one_of("fixed", "learned", "per_token"),
    )
    decay_schedule: str = defining("alibi", "The slope of each head and layer", one_of("alibi", "fla", "retnet"))
    gate_rank: int | None = defining(
        None, "The rank of linear attention's output gate. By default the head size", POSITIVE
    )
    lrpe_layers: list[int] = defining([0], "The linear-attention layers with relative positions", example="[0]")
    learn_lrpe: bool = defining(
        False, "Train LRPE's frequencies", needs=Allowed("model.lrpe_layers", lambda config: config.model.lrpe_layers)
    )

    # Softmax attention
    softmax_head_size: int | None = defining(None, "A softmax head's size. By default the width over the heads", SIZE)
    queries_per_key: int = defining(1, "The query heads of a softmax layer that share a key and a value", POSITIVE)
    window: int | None = of_context(
        None, "The tokens that a softmax layer sees, its own among them. By default all", between(2, 2**20)
    )
    qk_norm: bool = defining(False, "Normalise each head of q and k in the softmax layers, with a learned gain")
    qkv_bias: bool = defining(False, "Add a learned bias to q, k and v in the softmax layers")
    softmax_gate: bool = defining(
        False, "Multiply softmax attention's output by sigmoid(x W). mla has one for each head"
    )
    value_embeddings: bool = defining(
        False, "Add an embedding of each token to its value, from a table of its own in each softmax or sparse layer"
    )
    rope_base: float = of_context(10000.0, "The base of softmax attention's rotary embeddings", POSITIVE, needs=ROTATED)
    rope_factor: float = of_context(
        1.0, "Stretch the rotary embeddings, for a context this many times as long", at_least(1), needs=ROTATED
    )
    rope_original_length: int | None = of_context(
        None, "The length of the context before it is stretched", POSITIVE, needs=STRETCHED
    )
    rope_stretch: str = of_context(
        "yarn", "How to stretch them: by YaRN, or as Llama 3 does", one_of("yarn", "llama3"), needs=STRETCHED
    )
    rotary_fraction: float = defining(
        1.0, "The fraction of each head's channels that rotary embeddings rotate. 0 gives no positions", FRACTION
    )

    # Sparse attention, which also reads the keys above, except for the window
    sparse_window: int = of_context(
        1024, "The recent keys that a sparse layer sees, in whole blocks", between(16, 2**16)
    )
    sparse_picks: int = of_context(16, "The earlier blocks that each head of a query picks", PICKS)
    sparse_block: int = of_context(64, "The keys of a block", one_of(16, 32, 64))

    # Latent attention, which also reads softmax_head_size, softmax_gate and the rotary keys
    mla_rank: int | None = defining(None, "The size of mla's cached latent. By default four times the head size", SIZE)
    mla_query_rank: int | None = defining(None, "The size of a latent for mla's queries. By default none", SIZE)
    mla_shared_size: int | None = defining(
        None,
        "The channels that mla adds to each key, which all heads share and rotary turns. By default half a head",
        SIZE,
    )
    mla_value_size: int | None = defining(None, "The size of mla's values. By default the head size", SIZE)

    # The states of Gated DeltaNet, KDA, GLA and the Mambas
    state_heads: int | None = defining(
        None, "The heads of delta, kda, gla or mamba2. By default num_attention_heads, for mamba2 twice that", SIZE
    )
    state_key_heads: int | None = defining(None, "The key heads of delta or kda. By default one for each head", SIZE)
    state_key_size: int | None = defining(
        None, "K of their states [K, V]. By default the head size, for gla half. Also mamba's N, by default 16", SIZE
    )
    state_value_size: int | None = defining(None, "V of their states [K, V]. By default the head size", SIZE)
    kda_floor: float | None = defining(
        -5.0, "The lowest log decay of a kda layer. null leaves it unbounded, as in Kimi Linear", FLOOR
    )
    kda_rank: int | None = defining(None, "The rank of a kda layer's decay and output gate. By default full", SIZE)

    # The kernels
    backend: str = option(
        "auto", "What runs tnl's own kernels. auto is Triton wherever it can", one_of("auto", "triton", "torch")
    )
    linear_kernel: str = option(
        "lightning2",
        "lightning1 computes the same in quadratic time. It has no state, so generation uses lightning2",
        one_of("lightning2", "lightning1"),
    )
    softmax_kernel: str = option("flash", "cudnn needs data.reset_documents=false", one_of("flash", "cudnn"))

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def layer_mixers(self) -> list[str]:
        """Returns the name of each layer's mixer."""
        return [self.mixers[layer % len(self.mixers)] for layer in range(self.num_hidden_layers)]

    @property
    def layer_feed_forwards(self) -> list[str]:
        """Returns the name of each block's feed-forward layer."""
        dense = self.expert_settings.dense_layers if self.experts else self.num_hidden_layers
        return [self.feed_forward if layer < dense else "experts" for layer in range(self.num_hidden_layers)]

    @property
    def feed_forwards(self) -> list[str]:
        """Returns the names of the feed-forward layers that the options ask for."""
        return [self.feed_forward, "experts"] if self.experts else [self.feed_forward]

    @property
    def expert_settings(self) -> ExpertSettings:
        """Fills in the defaults. A sigmoid router gets the layout of DeepSeek-V3, and a softmax Qwen3.5-MoE's."""
        router = self.router or ("softmax" if "delta" in self.mixers else "sigmoid")
        softmax = router == "softmax"
        share = self.intermediate_size / (self.active_experts + self.shared_experts)
        sizes = [multiple * max(1, round(share / multiple)) for multiple in (256, 128, 64, 32)]  # The first is fastest.

        def given(value: Any, default: Any) -> Any:
            return default if value is None else value

        return ExpertSettings(
            size=given(self.expert_size, next((size for size in sizes if abs(size - share) <= share / 10), sizes[-1])),
            router=router,
            normalize=given(self.normalize_routing, self.active_experts > 1),
            shared_gate=given(self.shared_gate, softmax),
            dense_layers=given(self.dense_layers, 0 if softmax or self.num_hidden_layers == 1 else 1),
            balance_rate=given(self.balance_rate, 0.0 if softmax else 1e-3),
        )


# These options only choose kernels, so the same weights work with any of their values.
KERNEL_OPTIONS = tuple(key.name for key in keys_of(Architecture) if key.option.on_resume is OnResume.FREE)
