"""Every option of a model, with its default and its check. Both the run config and `TnlConfig` are built on this."""

from dataclasses import dataclass, field

CHOICES = {
    "norm": ("simple", "rms"),
    "glu_activation": ("none", "silu"),
    "decay": ("fixed", "learned", "per_token"),
    "decay_schedule": ("alibi", "fla", "retnet"),
    "linear_kernel": ("lightning2", "lightning1"),
    "softmax_kernel": ("flash", "cudnn"),
    "backend": ("auto", "triton", "torch"),
}
RECURRENT_MIXERS = ("linear", "hgrn")  # their states have a fixed size
MIXERS = ("linear", "softmax", "hgrn", "tnn")
# These choose how the function is computed, not which: weights move freely between their values.
KERNEL_OPTIONS = ("linear_kernel", "softmax_kernel", "backend")


@dataclass
class Architecture:
    hidden_size: int = 128
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    intermediate_size: int = 384
    vocab_size: int | None = None  # None: the tokenizer's, padded to a multiple of 128
    mixers: list[str] = field(default_factory=lambda: ["linear"])  # repeated over the layers
    norm: str = "simple"  # simple has no weights
    norm_eps: float = 1e-6
    glu_activation: str = "none"
    scale_embedding: bool = True  # by sqrt(hidden_size)
    tie_word_embeddings: bool = True
    initializer_range: float = 0.02

    # Linear attention
    decay: str = "fixed"  # learned and per_token start from the schedule
    decay_schedule: str = "alibi"
    gate_rank: int | None = None  # None: the head size
    lrpe_layers: list[int] = field(default_factory=lambda: [0])
    learn_lrpe: bool = False
    linear_kernel: str = "lightning2"

    # Softmax attention
    rope_base: float = 10000.0
    softmax_kernel: str = "flash"

    backend: str = "auto"  # of our own kernels

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def layer_mixers(self) -> list[str]:
        return [self.mixers[layer % len(self.mixers)] for layer in range(self.num_hidden_layers)]

    @property
    def is_recurrent(self) -> bool:
        """Whether every layer's state has a fixed size."""
        return set(self.layer_mixers) <= set(RECURRENT_MIXERS)

    def check(self) -> None:
        for name in ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size",
                     "gate_rank", "norm_eps", "initializer_range", "rope_base"):  # fmt: skip
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"model.{name} must be positive, not {value}")
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"model.{name} must be one of {', '.join(choices)}, not {value!r}")
        if not self.mixers or not set(self.mixers) <= set(MIXERS):
            raise ValueError(f"model.mixers must list one or more of {', '.join(MIXERS)}, not {self.mixers}")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"model.num_attention_heads={self.num_attention_heads} must divide model.hidden_size={self.hidden_size}"
            )
        if "softmax" in self.layer_mixers and self.head_size % 2:
            raise ValueError(
                f"Rotary embeddings need an even head size, not {self.head_size}: change model.hidden_size"
            )
        if self.linear_kernel == "lightning1" and self.decay != "fixed":
            raise ValueError(f"model.linear_kernel=lightning1 needs model.decay=fixed, not {self.decay}")
        linear = [layer for layer, mixer in enumerate(self.layer_mixers) if mixer == "linear"]
        if not set(self.lrpe_layers) <= set(linear):
            raise ValueError(
                f"model.lrpe_layers={self.lrpe_layers} must be among the linear-attention layers, {linear}. "
                "model.lrpe_layers=[] turns LRPE off."
            )
