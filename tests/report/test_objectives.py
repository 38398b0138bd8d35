"""Cost and SLOs, which must agree with what the gateway counts request by request."""

from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.config import Price, Slo, Slos
from tailgate.frame import to_frame
from tailgate.record import Outcome
from tailgate.report.measures import attainments, cost, limits_of, met, tally
from tests.report.tables import table
from tests.support.records import record

PRICE = Price(input=3, cached=0.3, cache_write=3.75, output=15)
TIMES = st.sampled_from([None, 0.0, 600.0, 1000.0, 1500.0])
LIMITS = st.sampled_from([None, 1])
RECORDS = st.builds(
    record,
    outcome=st.sampled_from(get_args(Outcome)),
    status=st.sampled_from([None, 200, 404, 503]),
    stream=st.sampled_from([None, True, False]),
    **dict.fromkeys(("upload_ms", "ttft_ms", "tpot_ms", "total_ms", "client_blocked_ms"), TIMES),
)


@settings(max_examples=40)
@given(st.lists(RECORDS, min_size=20, max_size=20), LIMITS, LIMITS, LIMITS)
def test_a_frame_is_judged_as_its_records_are(records, ttft, tpot, total):
    slo = Slo(ttft=ttft, tpot=tpot, total=total)
    limits = limits_of(Slos(batch=slo))["batch"]
    assert to_frame(records).select(met(limits)).to_series().to_list() == list(
        map(slo.met_by, records)
    )


def test_each_class_has_its_own_attainment_and_budget():
    rows = table(
        300,
        request_class=[None] * 200 + ["batch"] * 100,
        ttft_ms=[5000] * 3 + [100] * 197 + [5000] * 100,
        outcome=["ok"] * 199 + ["truncated"] + ["ok"] * 100,
    )
    slos = Slos(interactive=Slo(ttft=2), batch=Slo(total=60, target=0.9))
    interactive, batch = attainments(tally(rows, limits_of(slos)), slos, 1)
    assert (interactive.attainment, interactive.missed_by) == (0.98, {"failed": 1, "ttft": 3})
    assert interactive.budget_used == pytest.approx(2)
    assert (batch.requests, batch.attainment, batch.budget_used) == (100, 1, 0)


def test_cost_is_the_stored_one_or_else_worked_out():
    rows = table(
        5,
        model=["m", "m", "m", "m", "free"],
        input_tokens=[1000, 1000, 1000, None, 1000],
        cached_tokens=[900, 0, 0, None, 0],
        cache_write_tokens=[0, 800, None, None, None],
        output_tokens=100,
        cost=[None, None, 7.0, None, None],
    )
    found = cost(tally(rows, {}), {"m": PRICE}, 1)
    assert found.total == pytest.approx(7 + (300 + 270 + 1500) / 1e6 + (600 + 3000 + 1500) / 1e6)
    assert found.saved_by_cache == pytest.approx((900 * 2.7 - 800 * 0.75) / 1e6)
    assert found.unpriced_requests == 2
    assert cost(tally(table(5), {}), {}, 1) is None
