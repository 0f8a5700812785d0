from dataclasses import replace

import pytest

from tnl.configs.schema import Schedule
from tnl.training.schedule import learning_rate


@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        ("cosine", [1, 2, 1.7364, 1.1, 0.4636, 0.2]),
        ("linear", [1, 2, 1.55, 1.1, 0.65, 0.2]),
        ("wsd", [1, 2, 2, 2, 1.1, 0.2]),
    ],
)
def test_rates_at_every_step(kind, rates):
    schedule = Schedule(kind, warmup_steps=2, final_ratio=0.1, decay_fraction=1 / 3)
    assert [learning_rate(step, 6, 2.0, schedule) for step in range(1, 7)] == pytest.approx(rates, abs=1e-4)


@pytest.mark.parametrize(("kind", "rates"), [("linear", [1, 2, 1.55, 1.1, 0.65, 0.2]), ("wsd", [1, 2, 2, 2, 1.1, 0.2])])
def test_a_restart_warms_up_and_decays_again_over_the_remaining_steps(kind, rates):
    first = Schedule(kind, warmup_steps=1, final_ratio=0.1, decay_fraction=1 / 3)
    restarted = replace(first, restart_step=9, rewarmup_steps=2)
    found = [learning_rate(step, 15, 2.0, restarted) for step in range(1, 16)]
    assert found[:9] == [learning_rate(step, 9, 2.0, first) for step in range(1, 10)]
    assert found[9:] == pytest.approx(rates)
