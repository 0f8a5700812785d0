"""`MixerTests` compares the engine with `generate` for every mixer. Here is all else."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exports import exported
from families import MODELS
from helpers import DEVICE, error, small_model
from tokenizers import SentencePieceBPETokenizer, Tokenizer
from transformers import PreTrainedTokenizerFast

from tnl.common.errors import RunError
from tnl.data.tokenizer import load_tokenizer
from tnl.inference.device import prefill
from tnl.inference.engine import Engine
from tnl.inference.models import NoDecoder
from tnl.inference.requests import RequestError, Sampling, TooLong
from tnl.inference.state import TextState
from tnl.training.huggingface.pretrained import load_pretrained

SETTINGS = [
    Sampling(12),
    Sampling(5, temperature=1.0, seed=1),
    Sampling(20, temperature=0.7, top_p=0.8, seed=2, logprobs=2),
    Sampling(9, repetition_penalty=1.5, presence_penalty=1.0),
    Sampling(17, temperature=2.0, top_k=5, frequency_penalty=0.5, logit_bias={7: 3.0}, seed=-2),
]


def engine_of(family="tnl", device="cpu", **options):
    torch.manual_seed(0)
    return Engine(small_model(*MODELS[family], device=device), load_tokenizer("bytes"), **options)


def ids(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


def alone(engine, prompt, sampling, state=None):
    [completion] = engine.generate([prompt], sampling, state)
    return completion


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(prefill, "SLICE", 64)


def test_a_long_prompts_slices_grow_to_a_whole_pass_and_one_ends_at_its_last_multiple():
    state, ends = TextState(np.zeros(31_001, np.int64)), []
    while prefill.tokens_to_prefill(state):
        state = replace(state, read=state.read + len(prefill.next_slice(state)))
        ends.append(state.read)
    assert ends == [2048, 4096, 8192, 16_384, 24_576, 30_720, 31_000]


def run_staggered(engine):
    """Requests of every kind, of which one joins at each step."""
    jobs = [engine.job(ids(1 + 37 * n % 150, seed=n), SETTINGS[n % len(SETTINGS)]) for n in range(12)]
    for job in jobs:
        engine.scheduler.waiting.append(job)
        engine.scheduler.step()
    while engine.scheduler.is_busy:
        engine.scheduler.step()
    return jobs


@pytest.mark.parametrize("family", ["tnl", "llama", "windowed"])
@pytest.mark.sampled(2)
def test_in_bursts_and_padded_batches_each_request_gets_what_it_would_alone(short_slices, family):
    engine, single, keys = engine_of(family, batch_size=7, max_length=170), engine_of(family), set()
    engine.scheduler.burst = 4
    engine.scheduler.decoder.graphs = SimpleNamespace(run=lambda key, function: keys.add(key) or function())
    engine.warm_up()
    for job in run_staggered(engine):
        assert job.completion.tokens == alone(single, job.completion.prompt, job.sampling).tokens
        assert len(job.completion.tokens) == job.sampling.max_new_tokens
    assert {key for key in keys if isinstance(key, int)} == {1, 2, 4, 7}
    assert not engine.scheduler.running


@pytest.mark.parametrize("family", ["tnl", "llama", "windowed"])
@pytest.mark.sampled(3)
def test_a_job_that_is_preempted_again_and_again_gets_what_it_would_alone(short_slices, family):
    """On a GPU, this also checks the copies of a slot to the host and back."""
    device = DEVICE if family == "tnl" else "cpu"  # Softmax attention has no fp32 kernel for a GPU.
    engine, single = engine_of(family, device, batch_size=2, max_length=170), engine_of(family)
    scheduler, preempted = engine.scheduler, []
    scheduler.burst, scheduler.turn_seconds = 4, 0
    scored = Sampling(9, logprobs=0, score_prompt=True)
    jobs = [engine.job(ids(1 + 70 * (n % 3), seed=n), sampling) for n, sampling in enumerate([*SETTINGS, scored])]
    for number, job in enumerate(jobs):
        job.request = number
    scheduler.waiting += jobs
    while scheduler.is_busy:
        scheduler._next_prefill = 0
        scheduler.step()
        preempted += [job for job in scheduler.waiting if job.paused]
    assert set(preempted) == set(jobs)
    for job in jobs:
        expected = alone(single, job.completion.prompt, job.sampling)
        assert (job.completion.tokens, job.completion.cached_tokens) == (expected.tokens, 0)
        assert len(job.completion.prompt_scores) == len(expected.prompt_scores)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_after_the_warm_up_a_plain_request_waits_for_no_graph(temperature):
    engine, keys = engine_of(batch_size=3), set()
    engine.scheduler.decoder.graphs = SimpleNamespace(run=lambda key, function: keys.add(key) or function())
    engine.warm_up()
    recorded = keys.copy()
    list(engine.run(engine.job(ids(4), Sampling(tokens, temperature=temperature)) for tokens in (2, 4, 6)))
    assert keys == recorded


def test_a_burst_is_queued_before_a_prompt_is_read_and_a_job_that_ends_in_it_is_news_once():
    engine = engine_of(batch_size=2)
    scheduler, first, second = engine.scheduler, engine.job(ids(5), Sampling(8)), engine.job(ids(9), Sampling(8))
    scheduler.burst = 4
    scheduler.waiting.append(first)
    assert scheduler.step() == []
    scheduler.waiting.append(second)
    assert scheduler.step() == [first]
    assert (len(first.completion.tokens), first.is_finished, scheduler.running) == (8, True, [second])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["tnl", "selective", "qkvu", "hgrn", "tnn", "delta", "mamba2"])
def test_cuda_graphs_give_generates_tokens_and_the_host_waits_only_for_bursts(family):
    engine, single = engine_of(family, DEVICE, batch_size=7), engine_of(family)
    for job in run_staggered(engine):
        assert job.completion.tokens == alone(single, job.completion.prompt, job.sampling).tokens
    engine.warm_up()
    engine.scheduler.waiting.append(job := engine.job([1], Sampling(100, temperature=1.0)))
    engine.scheduler.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        while not job.is_finished:
            engine.scheduler.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", ["tied", "llama"])
def test_a_trained_model_stops_and_penalises_as_generate_does(kind):
    model, tokenizer, *_ = load_pretrained(str(exported(kind).folder), device="cpu")
    prompt = torch.tensor([list(b"state: de")])
    free = model.generate(prompt, max_new_tokens=30, repetition_penalty=1.3)[0, 9:].tolist()
    model.generation_config.eos_token_id = [256, free[6]]
    completion = alone(Engine(model, tokenizer, max_length=39), "state: de", Sampling(30, repetition_penalty=1.3))
    end = free.index(free[6])
    assert (completion.tokens, completion.finish_reason) == (free[: end + 1], "stop")
    assert completion.text == tokenizer.decode(free[:end])


@pytest.mark.parametrize("family", ["tnl", "llama"])
def test_a_prompts_scores_are_the_models(short_slices, family):
    engine, prompts = engine_of(family, batch_size=2), [ids(150), ids(70, seed=1)]
    for completion in engine.generate(prompts, Sampling(0, logprobs=3, score_prompt=True)):
        prompt = torch.tensor(completion.prompt)
        expected = engine.model(prompt[None]).logits[0, :-1].log_softmax(-1)
        own = torch.tensor([score.logprob for score in completion.prompt_scores])
        assert error(own, expected.gather(1, prompt[1:, None])[:, 0]) < 1e-5
        assert [token for token, _ in completion.prompt_scores[-1].likeliest] == expected[-1].topk(3).indices.tolist()


@pytest.mark.parametrize("family", ["tnl", "llama", "windowed"])
def test_a_second_question_reads_only_its_last_slice_and_gets_the_same_bits(short_slices, family):
    engine, document, sampling = engine_of(family, cache_bytes=2**24), ids(300), Sampling(8, logprobs=0)
    assert alone(engine, document + ids(9, seed=1), sampling).cached_tokens == 0
    second = alone(engine, document + ids(9, seed=2), sampling)
    assert second == replace(alone(engine_of(family), second.prompt, sampling), cached_tokens=256)
    next_turn = second.prompt + second.tokens + [1, 2]
    third = alone(engine, next_turn, sampling)
    assert (third.cached_tokens, third.tokens) == (308, alone(engine_of(family), next_turn, sampling).tokens)
    assert alone(engine, [255 - document[0], *document[1:]], sampling).cached_tokens == 0


def test_a_prompt_is_cached_before_its_transient_end_and_gets_the_same_tokens():
    engine, prompt = engine_of(batch_size=2, cache_bytes=2**24), ids(100)
    engine.scheduler.decoder.graphs = SimpleNamespace(run=lambda _, function: function())
    job = engine.job(prompt, Sampling(8))
    job.transient_tokens = 5
    assert next(engine.run([job])).tokens == alone(engine_of(), prompt, Sampling(8)).tokens
    assert alone(engine, prompt[:95] + ids(9, seed=1), Sampling(1)).cached_tokens == 95


def test_the_cache_keeps_its_budget_and_drops_what_was_used_least_recently():
    size = engine_of().read(ids(100)).nbytes
    engine = engine_of(cache_bytes=2 * size)
    cached = [alone(engine, ids(100, seed), Sampling(1)).cached_tokens for seed in (0, 1, 0, 2, 0, 1)]
    assert cached == [0, 0, 99, 0, 99, 0]
    assert size < engine.scheduler.cache.nbytes <= 2 * size


def test_a_long_prompt_and_a_stream_of_short_ones_hold_each_other_up_for_no_long(short_slices):
    engine = engine_of(batch_size=4)
    long = engine.job(ids(500), Sampling(1))
    engine.scheduler.waiting.append(long)
    short = []
    for _ in range(20):
        engine.scheduler.waiting.append(job := engine.job([1, 2, 3], Sampling(1)))
        short.append(job)
        engine.scheduler._next_prefill = 0
        engine.scheduler.step()
    assert long.is_finished and all(job.is_finished for job in short[:-2])


@pytest.mark.parametrize("family", ["tnl", "llama", "windowed"])
def test_a_state_is_saved_loaded_and_continued_in_several_ways(tmp_path, family):
    engine, sampling = engine_of(family, batch_size=3), Sampling(6)
    engine.read(" and more", state=engine.read("A long text " * 9)).fork().save(tmp_path / "book.state")
    state, questions = TextState.load(tmp_path / "book.state"), ["", " Who?", " And why?"]
    expected = engine.generate(["A long text " * 9 + " and more" + question for question in questions], sampling)
    found = list(engine_of(family, batch_size=2).generate(questions, sampling, state))
    assert [completion.tokens for completion in found] == [completion.tokens for completion in expected]
    assert found[1].cached_tokens == 116


def test_a_state_of_another_model_or_a_damaged_one_is_refused(tmp_path):
    state, other = engine_of().read("text"), Engine(small_model(), load_tokenizer("bytes"))
    with pytest.raises(RequestError, match="another model"):
        alone(other, "x", Sampling(), state)
    state.save(path := tmp_path / "state")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(RequestError, match="no whole state"):
        TextState.load(path)


def test_a_state_file_with_any_byte_changed_is_refused(tmp_path):
    state = engine_of().read("text")
    state.save(path := tmp_path / "state")
    saved = path.read_bytes()
    header_end = 8 + int.from_bytes(saved[:8], "little")
    for at in [*range(header_end), *range(header_end, len(saved), 499)]:
        path.write_bytes(saved[:at] + bytes([saved[at] ^ 3]) + saved[at + 1 :])
        with pytest.raises(RequestError):
            TextState.load(path)


@torch.no_grad()
def test_a_state_is_refused_by_a_model_that_differs_in_one_weight_or_only_in_its_dtype():
    engine, edited, rounded = engine_of(), engine_of(), engine_of()
    edited.model.model.embed_tokens.weight[ord("t"), 1] += 1
    with pytest.raises(RequestError, match="another model"):
        edited.read("x", engine.read("text"))
    rounded.model.bfloat16().float()
    with pytest.raises(RequestError, match="another model"):
        Engine(engine.model.bfloat16(), engine.tokenizer).read("x", rounded.read("text"))


@pytest.mark.parametrize("more", [" of the", "ful", "\nthe", "0"])
def test_text_that_continues_a_state_gains_no_leading_space(more):
    trained = SentencePieceBPETokenizer()
    trained.train_from_iterator(["the state of the\nful 0"], show_progress=False, initial_alphabet=["\n"])
    backend = Tokenizer.from_str(trained.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    engine = Engine(small_model(f"model.vocab_size={len(tokenizer)}"), tokenizer)
    assert backend.decode(engine.read(more, engine.read("the state")).ids.tolist()) == "the state" + more


def test_a_request_that_cannot_be_met_names_its_fault():
    engine = engine_of("llama", max_length=20)
    assert len(alone(engine, ids(15), Sampling(5)).tokens) == 5
    with pytest.raises(TooLong, match="15 tokens and 6 new ones pass max_length=20"):
        alone(engine, ids(15), Sampling(6))
    with pytest.raises(RequestError, match="the id 384"):
        alone(engine, [384], Sampling(1))
    with pytest.raises(RequestError, match="top_p"):
        alone(engine, "a", Sampling(1, top_p=0))
    with pytest.raises(RequestError, match="list of prompts"):
        engine.generate("a")
    with pytest.raises(NoDecoder, match="neither a TnlForCausalLM nor a LLaMA"):
        Engine(engine.model.model, engine.tokenizer)


@pytest.mark.parametrize("family", ["tnl", "llama"])
@torch.no_grad()
def test_logits_that_are_not_finite_end_their_own_request_and_leave_the_slot_clean(family):
    torch.manual_seed(0)
    model = small_model(*MODELS[family], "model.tie_word_embeddings=false")
    engine = Engine(model, load_tokenizer("bytes"), batch_size=2)
    expected = alone(engine, [1, 2], Sampling(4)).tokens
    model.model.embed_tokens.weight[300] = torch.nan
    completions = engine.generate([[1, 2], [5, 6, 7, 8, 300]], Sampling(4))
    assert next(completions).tokens == expected
    with pytest.raises(RunError, match="not finite"):
        next(completions)
    assert [completion.tokens for completion in engine.generate([[1, 2]] * 2, Sampling(4))] == [expected] * 2


def test_a_stream_that_is_dropped_frees_its_slot():
    engine = engine_of()
    next(engine.stream("a", Sampling(1000, logit_bias={65: 100})))
    assert "".join(engine.stream("b", Sampling(3, logit_bias={66: 100}))) == "BBB"
    assert engine.scheduler.decoder.slots.positions.tolist() == [3]
