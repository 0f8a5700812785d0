import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tnl.inference.device.sampler import Needs, Sampler
from tnl.inference.requests import Sampling

ROWS = 2000


def sampler_of(sampling, rows, vocab_size, banned=(), prompt=(0,)):
    sampler = Sampler(rows, vocab_size, banned, torch.device("cpu"))
    for row in range(rows):
        sampler.fill(row, sampling, np.array(prompt))
    return sampler


@pytest.mark.parametrize("temperature, top_p, top_k", [(1, 1, 0), (0.5, 0.7, 0), (3, 1, 4), (2, 0.6, 9), (1, 1e-9, 0)])
def test_even_draws_give_transformers_distribution(temperature, top_p, top_k):
    sampling, logits = Sampling(temperature=temperature, top_p=top_p, top_k=top_k), 2 * torch.randn(1, 30)
    sampler = sampler_of(sampling, ROWS, 30, banned=[0, 29])
    sampler.draws = torch.linspace(0, 1, ROWS)
    shares = sampler.choose(logits.expand(ROWS, -1), Needs.of(sampling)).bincount(minlength=30) / ROWS
    logits[0, [0, 29]] = -torch.inf
    for warper in (TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p)):
        logits = warper(None, logits)
    expected = logits[0].softmax(0)
    assert (shares - expected).abs().max() < 2 / ROWS
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),  # the prompt's tokens do not count
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2.0}, [1, 0, 0, 0, 0]),
        ({"logit_bias": {2: 2.1}}, [2] * 5),
    ],
)
def test_penalties_follow_their_definitions(settings, expected):
    sampling = Sampling(**settings)
    sampler = sampler_of(sampling, rows=1, vocab_size=3)
    assert [int(sampler.choose(torch.tensor([[3.0, 2.0, 1.0]]), Needs.of(sampling))) for _ in expected] == expected


def test_a_row_keeps_nothing_of_the_request_before():
    sampler = sampler_of(Sampling(repetition_penalty=2.0, logit_bias={2: 9.0}), rows=1, vocab_size=3, prompt=[0, 0])
    sampling = Sampling(repetition_penalty=2.0)
    sampler.fill(0, sampling, prompt=np.array([1]))
    assert sampler.choose(torch.tensor([[3.0, 4.0, 2.5]]), Needs.of(sampling)).tolist() == [0]
