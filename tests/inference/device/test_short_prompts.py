from types import SimpleNamespace

import numpy as np
import pytest
import torch
from families import MODELS
from helpers import DEVICE, GPU, error, small_model

from tnl.data.tokenizer import load_tokenizer
from tnl.inference.device import short_prompts
from tnl.inference.device.decoder import Decoder
from tnl.inference.device.prefill import prefill_slices
from tnl.inference.device.short_prompts import ShortPrompts
from tnl.inference.engine import Engine
from tnl.inference.requests import Sampling
from tnl.inference.state import TextState

WITHOUT_RECORDING = SimpleNamespace(run=lambda key, function: function())


@pytest.fixture(autouse=True)
def small_pass(monkeypatch):
    monkeypatch.setattr(short_prompts, "TOKENS", 96)


def texts(*lengths):
    """With that many tokens to read."""
    return [TextState(np.random.default_rng(length).integers(256, size=length + 1)) for length in lengths]


def reader_of(model):
    decoder = Decoder(model, rows=3, capacity=128)
    decoder.graphs = decoder.graphs or WITHOUT_RECORDING
    return ShortPrompts(decoder)


@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
def test_each_prompt_gets_the_state_that_it_would_alone(family):
    model = small_model(*MODELS[family], device=DEVICE)
    needs_bf16 = GPU and bool({"softmax", "sparse"} & set(model.config.mixers))
    reader = reader_of(model.bfloat16() if needs_bf16 else model)
    assert reader.fits(texts(5)) == model.model.is_recurrent
    for lengths in [(5,), (70, 2, 24), (3, 17)] if model.model.is_recurrent else []:
        for text, (state, hidden) in zip(texts(*lengths), reader.prefill(texts(*lengths)), strict=True):
            [(alone, alone_hidden)] = prefill_slices(model, [text])
            ours, theirs = ([x for layer in one.layers for x in layer] for one in (state, alone))
            assert state.read == alone.read
            assert max(map(error, [hidden, *ours], [alone_hidden, *theirs])) < (3e-2 if needs_bf16 else 1e-5)


@torch.no_grad()
def test_too_many_prompts_too_many_tokens_and_a_text_that_goes_on_do_not_fit():
    model = small_model()
    reader = reader_of(model)
    assert reader.fits(texts(32, 32, 32))
    assert not reader.fits(texts(32, 32, 33))
    assert not reader.fits(texts(1, 1, 1, 1))
    assert not reader.fits([prefill_slices(model, texts(4))[0][0]])


def test_a_kept_state_and_the_prompts_scores_outlast_later_passes():
    model, tokenizer = small_model(), load_tokenizer("bytes")
    engine, plain = (Engine(model, tokenizer, batch_size=2, cache_bytes=size) for size in (2**30, 0))
    engine.scheduler.decoder.graphs = WITHOUT_RECORDING
    first, other = (text.ids.tolist() for text in texts(80, 90))
    scored = Sampling(2, logprobs=0, score_prompt=True)
    for prompt, sampling in ((first, Sampling(4)), (other, scored), ([*first, 1, 2], Sampling(4))):
        [ours], [theirs] = (one.generate([prompt], sampling) for one in (engine, plain))
        assert ours.tokens == theirs.tokens
        ours_scores, their_scores = ([score.logprob for score in one.prompt_scores] for one in (ours, theirs))
        assert ours_scores == pytest.approx(their_scores, abs=1e-5)
    assert ours.cached_tokens == 80
