import pytest

from tailgate.plan import replay


@pytest.fixture(autouse=True)
def one_replay_each(monkeypatch):
    """Repeats only steady the percentiles, and would take most of these tests' time."""
    monkeypatch.setattr(replay, "_MOST_REPEATS", 1)
