import numpy as np
import pytest

from tailgate.config import Price
from tailgate.report.cache import unread_writes
from tests.report.tables import table

FREE, DEARER = Price(input=3, cached=1), Price(input=3, cached=1, cache_write=4)


def writes(**columns):
    counts = {"input_tokens": 1000, "cached_tokens": 0, "cache_write_tokens": 1000}
    return table(100, **counts, **columns)


@pytest.mark.parametrize("prices", [{}, {"m": FREE}, {"other": DEARER}])
def test_writes_that_cost_nothing_are_not_reported(prices):
    assert unread_writes(writes(dialect="chat"), prices, 1) is None


@pytest.mark.parametrize(("dialect", "prices"), [("anthropic", {}), ("chat", {"m": DEARER})])
def test_writes_that_are_paid_for_are_reported(dialect, prices):
    assert unread_writes(writes(dialect=dialect), prices, 1).unread == 90


def test_only_the_model_that_charges_counts():
    rows = writes(dialect="chat", model=np.where(np.arange(100) % 2, "m", "other"))
    assert unread_writes(rows, {"m": DEARER, "other": FREE}, 1).writes == 45
