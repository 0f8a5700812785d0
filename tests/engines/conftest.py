"""Tiny trained models and their native exports, for the engines that `make test-engines` installs."""

import functools
import json
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import pytest
import torch
from exports import train_each
from ranks import run_ranks

from tnl.training.huggingface.export import export
from tnl.training.huggingface.pretrained import load_pretrained

# llama.cpp's converter needs a published tokenizer for some classes. Its large vocabulary makes each step slow.
GPT2 = ["data.tokenizer=openai-community/gpt2", "train.steps=40", "train.batch_size=2", "train.seq_len=32"]
EXPERTS = ["model.experts=4", "model.expert_size=32"]
LATENT = ["model.mla_rank=256", "model.mla_shared_size=64"]  # These are the smallest sizes that vLLM takes.
TNL = ["model=tnl_tiny", "model.lrpe_layers=[]", "model.hidden_size=128", "train.batch_size=2"]
KIMI = ["model=kda_tiny", "model.kda_floor=null", "model.kda_rank=32", "model.rotary_fraction=0"]
MODELS = {
    "tnl": [*TNL, "model.hidden_size=192", "model.num_attention_heads=3"],
    "ling": ["model=ling_tiny", "model.hidden_size=128", "train.batch_size=2"],
    "ling_hybrid": [*TNL, "model.mixers=[linear,mla]", *LATENT, *EXPERTS, "model.routed_scale=2"],
    "kda_hybrid": ["model=kda_hybrid_tiny", "model.mixers=[kda,mla]", *LATENT, *GPT2],
    "kimi": [*KIMI, "model.mixers=[kda,mla]", *LATENT, *EXPERTS, *GPT2, "train.steps=70"],
    "delta": ["model=delta_tiny", *GPT2],
    "delta_hybrid": ["model=delta_hybrid_tiny", "model.num_hidden_layers=4", "model.state_key_heads=1", *GPT2],
    "delta_experts": ["model=delta_hybrid_tiny", "model.mixers=[delta,softmax]", *EXPERTS, *GPT2, "train.steps=70"],
    "mamba2": ["model=mamba2_tiny"],
    "llama": ["model=llama_tiny"],
}
TRAINING = [
    "model.hidden_size=64", "model.intermediate_size=128", "optimizer=muon", "train.seq_len=64", "train.batch_size=4",
    "train.steps=100", "validation.tokens=64",
]  # fmt: skip
TEXT = " ".join(topics["with"].encode("ascii", "ignore").decode().split()[4:70])
# The second prompt is longer than a chunk of any kernel. It ends in known text, or a model may repeat one token.
PROMPTS = [TEXT[:40], "The state decays with each token, é 数 " * 7 + TEXT[:61]]
TOKENS = 16


class Trained(NamedTuple):
    folder: Path
    model: Any  # This is the run's own model, which no conversion has touched.
    tokenizer: Any

    def check(self, generate, tolerance, prompts=None):
        """Compares an engine's ids for each prompt, its greedy tokens and their log-probabilities with ours."""
        results = generate(PROMPTS[:prompts], TOKENS)
        for text, theirs in zip(PROMPTS[:prompts], results, strict=True):
            prompt = self.tokenizer(text, return_tensors="pt").input_ids
            assert theirs["prompt"] == prompt[0].tolist()
            ids = self.model.generate(prompt, max_new_tokens=TOKENS, eos_token_id=None)[0]
            tokens = ids[-TOKENS:]
            assert theirs["tokens"] == tokens.tolist()
            logprobs = self.model(ids[None]).logits[0, -TOKENS - 1 : -1].log_softmax(1)[range(TOKENS), tokens]
            difference = (logprobs - torch.tensor(theirs["logprobs"])).abs().max()
            print(f"{self.folder.name}: within {difference:.1g} on {self.tokenizer.decode(tokens)!r}")
            assert difference < tolerance
            assert len(set(theirs["tokens"])) > 4, "this text says too little"


@pytest.fixture(scope="session")
def engines():
    if "TNL_ENGINES" not in os.environ:
        pytest.skip("`make test-engines` runs it")
    return Path(os.environ["TNL_ENGINES"])


@pytest.fixture(scope="session")
def trained(engines, tmp_path_factory):
    """Gives the `Trained` model of a name in `MODELS`."""
    root = tmp_path_factory.mktemp("engines")
    text = root / "text.jsonl"
    text.write_text((json.dumps({"text": TEXT}) + "\n") * 50)

    @functools.cache
    def train(name):
        run = root / f"{name}-run"
        run_ranks(1, train_each, text, {run: [*TRAINING, *MODELS[name], "train.precision=fp32"]})
        export(run, root / name, format="native", max_length=512)
        ours = load_pretrained(str(run), device="cpu")
        return Trained(root / name, ours.model, ours.tokenizer)

    return train
