import pytest
from interpreter import round_to_fp8_rightly


@pytest.fixture(autouse=True)
def true_rounding(monkeypatch):
    round_to_fp8_rightly(monkeypatch)
