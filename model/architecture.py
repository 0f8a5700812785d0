"""Every option of a model. Both the run config and `TnlConfig` are built on this, and the mixers read it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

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
ROTATED = Allowed("a model.rotary_fraction above 0", lambda config: config.model.rotary_fraction > 0)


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

    # The embedding and the initial weights
    scale_embedding: bool = defining(True, "Multiply the embedding by sqrt(d)")
    tie_word_embeddings: bool = defining(True, "The head shares the embedding's weights")
    initializer_range: float = defining(0.02, "The standard deviation of the initial weights", POSITIVE)
    embedding_std: float | None = defining(None, "Replaces initializer_range for the embedding and the head", POSITIVE)
    output_std: float | None = defining(
        None, "Replaces initializer_range for the last matrix of each sublayer", NOT_NEGATIVE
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
    softmax_gate: bool = defining(False, "Multiply softmax attention's output by sigmoid(x W)")
    rope_base: float = of_context(10000.0, "The base of softmax attention's rotary embeddings", POSITIVE, needs=ROTATED)
    rope_factor: float = of_context(
        1.0, "Stretch the rotary embeddings by YaRN, for a context this many times as long", at_least(1), needs=ROTATED
    )
    rope_original_length: int | None = of_context(
        None,
        "The length of the context before YaRN stretches it",
        POSITIVE,
        needs=Allowed("a model.rope_factor above 1", lambda config: config.model.rope_factor > 1),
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

    # The states of Gated DeltaNet, GLA and the Mambas
    state_heads: int | None = defining(
        None, "The heads of a delta, gla or mamba2 layer. By default num_attention_heads, for mamba2 twice that", SIZE
    )
    state_key_heads: int | None = defining(None, "The key heads of a delta layer. By default one for each head", SIZE)
    state_key_size: int | None = defining(
        None, "K of their states [K, V]. By default the head size, for gla half. Also mamba's N, by default 16", SIZE
    )
    state_value_size: int | None = defining(None, "V of their states [K, V]. By default the head size", SIZE)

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


# These options only choose kernels, so the same weights work with any of their values.
KERNEL_OPTIONS = tuple(key.name for key in keys_of(Architecture) if key.option.on_resume is OnResume.FREE)
