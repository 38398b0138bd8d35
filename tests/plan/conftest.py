import pytest

from tailgate.plan import planner, replay


@pytest.fixture(autouse=True)
def fewer_replays(monkeypatch):
    """Repeats and a finer curve only steady the figures, and would take most of the time."""
    monkeypatch.setattr(replay, "_MOST_REPEATS", 1)
    monkeypatch.setattr(planner, "_CURVE_STEP", 2)
