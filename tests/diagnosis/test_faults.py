"""Faults that strike few requests or all of them, and blame that must land in the right place."""

from datetime import timedelta
from heapq import heappop, heappush

import polars as pl
import pytest

from tailgate.diagnosis.tail import diagnose, explain
from tailgate.frame import to_frame
from tailgate.record import FailedAttempt, FleetEvent
from tests.diagnosis.formula import (
    START,
    delay,
    diagnosed,
    fail,
    fleet,
    freeze,
    slow_down,
    system_causes,
)

seeds = pytest.mark.parametrize("seed", range(2))


def began_with(finding, record):
    return abs(finding.began - record.started_at) < timedelta(seconds=10)


@seeds
@pytest.mark.parametrize("every", [200, 100, 50])
def test_a_few_requests_that_are_ten_times_slower(every, seed):
    records = fleet(1000, seed=seed)
    for record in records[7::every]:
        delay(record, 9 * record.total_ms)
    assert system_causes(diagnosed(records)) == ["unexplained"]


def test_a_few_failures_are_placed_on_their_replica():
    records = fleet(1000)
    for record in records[1::48]:
        fail(record, "upstream_error", status=502)
    (top, *_) = diagnosed(records).findings
    assert (top.cause, top.where.replica, top.requests) == ("retry", "r1", 21)


@seeds
@pytest.mark.parametrize("count", [400, 10_000])
def test_a_replica_that_stands_still_once(count, seed):
    records = fleet(count, every_s=0.1, seed=seed)
    moment = records[200].started_at
    freeze(records, "r2", moment, 4000)
    diagnosis = diagnosed(records)
    top = diagnosis.findings[0]
    assert (system_causes(diagnosis), top.where.replica, top.ongoing) == (["stall"], "r2", False)
    assert abs(top.began - moment) < timedelta(seconds=0.5)
    assert abs(top.ended - moment - timedelta(seconds=4)) < timedelta(seconds=0.5)


def test_a_queue_that_every_request_stands_in():
    records = fleet()
    for number, record in enumerate(records):
        delay(record, 6000 + number * 997 % 4000, "queue_ms")
    diagnosis = diagnosed(records)
    top = diagnosis.findings[0]
    assert (system_causes(diagnosis), top.ongoing, top.ended) == (["fleet_overload"], True, None)
    assert top.lost_s == pytest.approx(8 * len(records), rel=0.05)


@seeds
@pytest.mark.parametrize("factor", [1.4, 1.8])
def test_a_replica_that_is_a_little_slow_for_a_while(factor, seed):
    records = fleet(1200, seed=seed)
    for record in records[401:701:4]:
        slow_down(record, factor)
    diagnosis = diagnosed(records)
    top = diagnosis.findings[0]
    assert (system_causes(diagnosis), top.where.replica) == (["slow_replica"], "r1")
    assert began_with(top, records[401])
    assert abs(top.ended - records[701].started_at) < timedelta(seconds=10)


@seeds
@pytest.mark.parametrize("factor", [1.35, 3])
@pytest.mark.parametrize("onset", [900, 333, 100])
def test_all_replicas_are_slower_from_one_moment_on(onset, factor, seed):
    records = fleet(1000, seed=seed)
    healthy = [record.total_ms for record in records]
    for record in records[onset:]:
        slow_down(record, factor)
    diagnosis = diagnosed(records)
    top = diagnosis.findings[0]
    assert (system_causes(diagnosis), top.ongoing) == (["fleet_slowdown"], True)
    assert began_with(top, records[onset])
    gain = top.gain["p95"]
    assert gain.low_ms <= pl.Series(healthy).quantile(0.95) <= gain.high_ms


@pytest.mark.parametrize("new_pods", [False, True])
def test_a_slowdown_is_placed_at_the_revision_that_brought_it(new_pods):
    records = fleet(800, replica_labels={"revision": "v1", "zone": "a"})
    for record in records[500:]:
        record.replica_labels = {"revision": "v2", "zone": "a"}
        record.replica += "-new" * new_pods
        slow_down(record, 2)
    top = diagnosed(records).findings[0]
    assert (top.cause, top.where.labels) == ("fleet_slowdown", {"revision": "v2"})


def test_a_period_that_is_slow_throughout_is_held_against_the_past():
    records = fleet(2000)
    for record in records[1500:]:
        slow_down(record, 1.6)
    inside = pl.col("started_at") >= records[1700].started_at
    top = diagnose(to_frame(records), only=inside).findings[0]
    assert top.cause == "fleet_slowdown"
    assert began_with(top, records[1500])


def test_a_fault_that_ended_before_the_period_is_not_told():
    records = fleet(2000)
    for record in records[500:900]:
        slow_down(record, 3)
    after = pl.col("started_at") >= records[1200].started_at
    assert system_causes(diagnose(to_frame(records), only=after)) == []


@pytest.mark.parametrize("signs", ["fingerprints", "reasons"])
def test_a_broken_prefix_needs_no_cached_counts(signs):
    records = fleet(600)
    for number, record in enumerate(records):
        broken = record.app == "a" and number >= 300
        record.template = f"{record.app}-1"
        head = f"{number:08x}" if broken else record.app
        if signs == "fingerprints":
            record.prefix = [(12_000, head), (12_000 + 4 * record.input_tokens, f"{number:016x}")]
        elif broken:
            record.miss_reason = "prefix_changed"
        record.input_tokens += 3000
        delay(record, 300 * broken)
    top = diagnosed(records).findings[0]
    assert (top.cause, top.where.app, top.where.template) == ("cache_miss", "a", "a-1")
    assert began_with(top, records[300])


@pytest.mark.parametrize(
    ("outcome", "reason", "status", "cause"),
    [
        ("rejected", "internal_error", 500, "gateway_failure"),
        ("shutdown", "shutdown", 200, "gateway_failure"),
        ("rejected", "no_replica", 503, "replicas_down"),
        ("rejected", "gateway_overloaded", 503, "gateway_overload"),
        ("rejected", "queue_full", 503, "gateway_queue"),
        ("upstream_error", None, 429, "rate_limited"),
    ],
)
def test_a_failure_is_blamed_on_whoever_made_it(outcome, reason, status, cause):
    records = fleet(pool="p")
    for record in records[200:220]:
        fail(record, outcome, reason, status)
        if outcome == "rejected":
            record.pool = record.replica = record.model = None
    assert system_causes(diagnosed(records)) == [cause]
    assert explain(records[210].record_id, to_frame(records)).findings[0].cause == cause


def test_failures_that_a_log_gives_no_time_still_count():
    records = fleet(150)
    for record in records[20:]:
        fail(record, "upstream_error", status=429)
        record.total_ms = None
    diagnosis = diagnosed(records)
    assert system_causes(diagnosis) == ["rate_limited"] and diagnosis.findings[0].requests == 130


def test_many_failures_do_not_make_the_answers_look_long():
    records = fleet(150)
    for record in records:
        record.output_tokens, record.total_ms = 100, 2000
    for record in records[20:]:
        fail(record, "upstream_error", status=429)
        record.output_tokens, record.total_ms = 0, None
    assert [found.cause for found in diagnosed(records).findings] == ["rate_limited"]


def test_an_unexplained_delay_asks_only_for_what_the_log_lacks():
    records = fleet(replica=None)
    for record in records[::10]:
        delay(record, 9000)
    found = diagnosed(records).findings[0]
    assert found.cause == "unexplained"
    assert "the replica" in found.fix and "first token" not in found.fix


def test_a_failure_on_another_route_is_the_replicas():
    records = fleet(100, operation="other")
    for record in records:
        record.output_tokens = record.chunks = None
    for record in records[::10]:
        fail(record, "upstream_error", status=502)
    assert system_causes(diagnosed(records)) == ["retry"]
    assert explain(records[0].record_id, to_frame(records)).findings[0].cause == "retry"


@pytest.mark.parametrize(("provider", "cause"), [(None, "slow_replica"), (True, "provider_slow")])
def test_one_address_is_a_provider_only_if_the_records_say_so(provider, cause):
    records = fleet(replicas=1, is_provider=provider)
    for record in records[200:300]:
        slow_down(record, 3)
    assert system_causes(diagnosed(records)) == [cause]


def test_a_short_lag_takes_only_its_own_part_of_a_silence():
    records = fleet(every_s=0.1, loop_lag_ms=84)
    (frozen, *_) = freeze(records, "r2", records[200].started_at, 2500)
    assert system_causes(diagnosed(records)) == ["stall"]
    claims = explain(frozen.record_id, to_frame(records)).claims_ms
    assert claims["stall"] > 0.75 * 2500
    assert claims["gateway_overload"] <= 2 * 84


def test_late_starts_that_all_ask_for_structured_output():
    records = fleet(structured_output=False)
    for record in records[::9]:
        record.structured_output = True
        delay(record, 3000)
    assert system_causes(diagnosed(records)) == ["structured_output"]


def test_a_wait_for_an_adapter_is_not_a_wait_for_a_slot():
    records = fleet(engine_waiting_max=0, engine_deferred_max=0)
    for record in records[::9]:
        record.engine_deferred_max = 2
        delay(record, 3000)
    top = diagnosed(records).findings[0]
    assert top.cause == "deferred"
    assert "--max-loras" in top.fix


def test_twice_the_healthy_time_is_never_normal():
    records = fleet(noise=0.5)
    table = diagnosed(records).table
    doubled = table.filter(pl.col("total_ms") > 2.05 * pl.col("expected_ms"))["record_id"]
    assert len(doubled) > 10
    assert {explain(each, table).verdict for each in doubled[:5]} == {"system"}


@pytest.mark.parametrize("streamed", [True, False])
def test_answers_of_one_length_still_give_a_time_per_token(streamed):
    records = fleet()
    for number, record in enumerate(records):
        record.output_tokens = record.chunks = record.reads = 500
        record.total_ms = record.ttft_ms + 499 * 20 + number * 37 % 200
        if not streamed:
            record.ttft_ms = record.chunks = record.reads = None
    diagnosis = diagnosed(records)
    assert system_causes(diagnosis) == []
    assert diagnosis.lines[0].output_token_ms == pytest.approx(20, rel=0.05)


def test_a_stall_in_a_log_of_five_columns_is_no_overload():
    records = fleet(800, replicas=1, every_s=0.3)
    freeze(records, "r0", records[400].started_at, 12_000)
    for record in records:
        record.replica = record.max_gap_ms = record.gaps = record.chunks = record.reads = None
    diagnosis = diagnosed(records)
    assert system_causes(diagnosis) == ["stall"]
    assert began_with(diagnosis.findings[0], records[400])


def test_a_replica_that_answers_nobody_until_they_give_up_stood_still():
    records = fleet(800)
    for record in records[401:601:4]:
        fail(record, "cancelled", "client_left")
        record.total_ms = 10_000
    diagnosis = diagnosed(records)
    assert (system_causes(diagnosis), diagnosis.findings[0].where.replica) == (["stall"], "r1")


@pytest.mark.parametrize("streamed", [True, False])
def test_a_closed_loop_on_too_few_slots(streamed):
    records, free_at, waiting = fleet(500, replicas=1), [0.0] * 8, [0.0] * 40
    for record in records:
        sent = heappop(waiting)
        begins = max(sent, heappop(free_at))
        record.started_at = START + timedelta(milliseconds=sent)
        delay(record, begins - sent)
        heappush(free_at, sent + record.total_ms)
        heappush(waiting, sent + record.total_ms)
        if not streamed:
            record.stream, record.ttft_ms, record.chunks, record.reads = False, None, None, None
            record.engine_running, record.engine_waiting, record.engine_waiting_max = 8, 31, 32
    assert system_causes(diagnosed(records)) == ["slot_limit"]


def test_a_rolling_update_is_one_finding_at_its_revision():
    records = fleet(1200, replica_labels={"revision": "v1"})
    for number, record in enumerate(records):
        if number >= 400 + 150 * (number % 4):
            record.replica, record.replica_labels = f"new-{record.replica}", {"revision": "v2"}
            slow_down(record, 1.6)
    diagnosis = diagnosed(records)
    top = diagnosis.findings[0]
    assert (system_causes(diagnosis), top.where.labels) == (["fleet_slowdown"], {"revision": "v2"})
    assert began_with(top, records[400])


def test_a_slow_replica_that_was_taken_out_is_over():
    records = fleet(1200)
    for record in records[201::4]:
        slow_down(record, 2)
    records = [r for number, r in enumerate(records) if number < 600 or r.replica != "r1"]
    top = diagnosed(records).findings[0]
    assert (top.where.replica, top.ongoing) == ("r1", False)


@pytest.mark.parametrize("every_s", [2, 0.15])
@pytest.mark.parametrize("onset", [0, 400])
def test_a_delay_before_every_first_token_is_no_overload(every_s, onset):
    records = fleet(800, every_s=every_s, replica=None)
    for number, record in enumerate(records[onset:]):
        delay(record, 7000 + number * 37 % 1000)
    assert system_causes(diagnosed(records)) == ["unexplained"]


def test_a_small_model_that_fails_is_not_hidden_by_a_large_one():
    small = fleet(20, seed=1, model="small")
    for record in small:
        fail(record, "upstream_error", status=502)
    top = diagnosed(fleet() + small).findings[0]
    assert (top.cause, top.where.model) == ("retry", "small")


def test_a_first_token_that_came_with_the_last_sets_no_pace():
    records = fleet()
    for record in records:
        record.chunks = record.reads = None
    for record in records[200:]:
        record.ttft_ms = record.total_ms
    assert system_causes(diagnosed(records)) == []


def test_attempts_that_fail_are_a_fault_though_their_retries_cost_nothing():
    records = fleet()
    for record in records[::40]:
        record.failed_attempts = [FailedAttempt("r3", "status_502", 2)]
        delay(record, 2, "retry_ms")
    top = diagnosed(records).findings[0]
    assert (top.cause, top.where.replica) == ("retry", "r3")


def test_a_burst_that_holds_up_many_of_the_requests_is_no_hiccup():
    records = fleet(40, tpot=1, every_s=0.01)
    for place, record in enumerate(records[20:31]):
        delay(record, 300 + 30 * place, "wait_ms")
    assert system_causes(diagnosed(records)) == ["gateway_queue"]


def shunned(seed, factor):
    """From the 300th request on, r0 gets one in 50. Routing says that it is slow."""
    records = fleet(600, replicas=3, noise=0.03, seed=seed)
    for number, record in enumerate(records[300:]):
        record.replica = "r0" if number % 50 == 0 else f"r{1 + number % 2}"
        slow_down(record, factor if record.replica == "r0" else 1)
    at = records[300].started_at + timedelta(seconds=11)
    return diagnosed(
        records, [FleetEvent(event_id="e", at=at, gateway="g", kind="slowed", replica="r0")]
    )


@seeds
def test_a_slow_replica_that_routing_hides_is_named_and_still_going_on(seed):
    top = shunned(seed, factor=1.5).findings[0]
    assert (top.cause, top.where.replica, top.ended) == ("slow_replica", "r0", None)
    assert "Routing moved most traffic away" in top.evidence


@seeds
def test_routing_is_not_believed_where_the_records_show_no_slowness(seed):
    assert system_causes(shunned(seed, factor=1)) == []


@pytest.mark.parametrize("kept_apart", [True, False])
def test_long_prompts_that_routing_keeps_apart_are_named_first(kept_apart):
    records = fleet(600, replicas=2, every_s=0.1)
    for record in records[20::40]:
        delay(record, (20_000 - record.input_tokens) / 10)
        record.app, record.input_tokens = "archive", 20_000
        record.replica = "r2" if kept_apart else record.replica
    top = diagnosed(records).findings[0]
    assert ("routing keeps them apart" in top.summary) == kept_apart
    assert not kept_apart or (top.cause, top.where.app) == ("long_prompt", "archive")
