import json
import re
from datetime import timedelta

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.diagnosis.tail import NEEDED_COLUMNS, diagnose, explain
from tailgate.frame import SCHEMA, to_frame
from tailgate.record import FailedAttempt
from tests.diagnosis.formula import delay, diagnosed, fleet, pause, slow_down, system_causes


def only(records, *columns):
    kept = ("record_id", "started_at", *columns)
    return to_frame(records).with_columns(
        pl.lit(None, SCHEMA[name]).alias(name) for name in SCHEMA if name not in kept
    )


@pytest.mark.parametrize("noise", [0.02, 0.2, 0.4])
@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_fleet_has_only_long_answers(noise, seed):
    diagnosis = diagnosed(fleet(noise=noise, seed=seed))
    assert (diagnosis.verdict, diagnosis.findings[0].cause) == ("workload", "long_output")


@pytest.mark.parametrize(
    ("lag_ms", "tokens_a_read", "causes"),
    [(200, 8, ["gateway_overload"]), (200, 1, []), (5, 8, [])],
    ids=["starved", "a hiccup in each stream", "a buffer in front of each replica"],
)
@pytest.mark.parametrize("spell", [slice(None), slice(200, 300)], ids=["throughout", "for a while"])
def test_a_starved_gateway_is_named(spell, lag_ms, tokens_a_read, causes):
    records = fleet(loop_lag_ms=1)
    for record in records[spell]:
        record.loop_lag_ms = lag_ms
        record.reads = -(-record.chunks // tokens_a_read)
        delay(record, 100)
    assert system_causes(diagnosed(records)) == causes


def test_a_slow_replica_is_not_put_down_to_hiccups_of_the_gateway():
    records = fleet(loop_lag_ms=5)
    for record in records:
        if record.replica == records[0].replica:
            slow_down(record, 3.5)
            record.loop_lag_ms = 0.2 * (
                record.total_ms - record.ttft_ms
            )  # a long stream meets a worse one
    assert system_causes(diagnosed(records)) == ["slow_replica"]


def test_the_line_is_the_healthy_one_even_when_half_the_requests_are_slow():
    records = fleet(replicas=2)
    for record in records[::2]:
        slow_down(record, 3)
    diagnosis = diagnosed(records)
    (line,) = diagnosis.lines
    assert line.output_token_ms == pytest.approx(20, rel=0.05)
    assert line.input_token_ms == pytest.approx(0.1, rel=0.15)
    assert diagnosis.findings[0].where.replica == "r0"


@pytest.mark.parametrize("tpot", [5, 200])
def test_thresholds_follow_the_speed_of_the_model(tpot):
    records = fleet(tpot=tpot, every_s=tpot / 80)
    for record in records[1::4]:
        slow_down(record, 1.3)
    top = diagnosed(records).findings[0]
    assert (top.cause, top.where.to_json()) == ("slow_replica", {"replica": "r1"})
    assert "1.3 times" in top.summary


def test_replicas_that_share_a_label_are_named_by_it():
    records = fleet(600, replicas=6)
    for record in records:
        record.replica_labels = {"gpu": "l4" if record.replica < "r2" else "h100", "zone": "a"}
        slow_down(record, 2.5 if record.replica < "r2" else 1)
    assert diagnosed(records).findings[0].where.to_json() == {"labels": {"gpu": "l4"}}


def test_two_slow_replicas_with_nothing_in_common_get_a_finding_each():
    records = fleet(600, replicas=6)
    for record in records[::3]:
        slow_down(record, 3)
    places = {found.where.replica for found in diagnosed(records).findings[:2]}
    assert places == {"r0", "r3"}


def test_two_faults_are_both_found_the_larger_first():
    records = fleet()
    for record in records[::8]:
        delay(record, 5000, "wait_ms")
    for record in records[3::14]:
        pause(record, 6000)
    assert system_causes(diagnosed(records)) == ["gateway_queue", "stall"]


@pytest.mark.parametrize("harm", [lambda r: pause(r, 4000), lambda r: slow_down(r, 4)])
def test_a_fault_in_part_of_the_period_has_its_times(harm):
    records = fleet(800, every_s=1)
    for record in records[400:600:4]:
        harm(record)
    where = diagnosed(records).findings[0].where
    assert abs(where.since - records[400].started_at) < timedelta(seconds=20)
    assert abs(where.until - records[600].started_at) < timedelta(seconds=20)


def test_a_fault_that_is_always_there_has_none():
    records = fleet()
    for record in records[::9]:
        pause(record, 4000)
    assert diagnosed(records).findings[0].where.to_json() == {}


def test_a_bad_ten_minutes_is_found_in_a_long_day():
    records = fleet(20_000, every_s=2)
    assert diagnosed(records).verdict == "workload"
    for record in records[9000:9300]:
        delay(record, 8000, "wait_ms")
    top = diagnosed(records).findings[0]
    assert (top.cause, top.requests) == ("gateway_queue", 300)
    assert abs(top.where.since - records[9000].started_at) < timedelta(seconds=30)


def test_one_short_hiccup_is_no_fault():
    records = fleet(tpot=5, every_s=0.03)
    for record in records[200:211]:
        pause(record, 600)
    assert system_causes(diagnosed(records)) == []


def test_models_are_judged_apart():
    slow_model = fleet(100, tpot=150, every_s=1, seed=1, model="large")
    assert system_causes(diagnosed(fleet() + slow_model)) == []
    for record in slow_model[::4]:
        slow_down(record, 3)
    where = diagnosed(fleet() + slow_model).findings[0].where
    assert (where.model, where.replica) == ("large", "r0")


def test_output_tokens_and_total_time_are_enough_for_a_verdict():
    records = fleet()
    assert diagnose(only(records, "output_tokens", "total_ms")).verdict == "workload"
    for record in records[::10]:
        slow_down(record, 4)
    diagnosis = diagnose(only(records, "output_tokens", "total_ms"))
    assert system_causes(diagnosis) == ["unexplained"]
    missing = {spot.missing for spot in diagnosis.blind_spots}
    assert missing >= {"the time to the first token", "the replica of each request"}


def test_without_token_counts_there_is_no_verdict():
    diagnosis = diagnose(only(fleet(), "total_ms"))
    assert (diagnosis.verdict, diagnosis.findings) == ("insufficient_data", [])
    assert "output token" in diagnosis.headline


@pytest.mark.parametrize("count", [0, 5])
def test_a_few_requests_are_too_few(count):
    diagnosis = diagnosed(fleet(count))
    assert (diagnosis.verdict, diagnosis.requests) == ("insufficient_data", count)


def test_callers_mistakes_and_early_cancels_are_not_the_systems():
    records = fleet()
    for record in records[::5]:
        record.outcome, record.total_ms, record.ttft_ms = "client_error", 3, None
    for record in records[1::5]:
        record.outcome, record.output_tokens, record.chunks, record.reads = "cancelled", None, 2, 2
        record.total_ms = record.ttft_ms + 30
    assert system_causes(diagnosed(records)) == []


def test_requests_cancelled_after_a_long_wait_count_as_at_least_that_slow():
    records = fleet()
    for record in records[::10]:
        record.outcome, record.total_ms, record.wait_ms = "cancelled", 9000, 9000
        record.ttft_ms = record.output_tokens = record.chunks = record.reads = None
    assert system_causes(diagnosed(records)) == ["gateway_queue"]


def test_a_retry_is_placed_where_the_attempt_failed_not_where_it_was_served():
    records = fleet()
    for record in records[::8]:
        delay(record, 4000, "retry_ms")
        record.failed_attempts = [FailedAttempt("r3", "reset", 4000)]
    top = diagnosed(records).findings[0]
    assert (top.cause, top.where.replica) == ("retry", "r3")


def test_without_cached_counts_fingerprints_show_a_miss_which_is_labelled_an_estimate():
    records = fleet(template="t")
    for number, record in enumerate(records):
        head = f"{number:08x}" if number % 9 == 8 else "same"
        record.prefix = [(40_000, head), (40_000 + 4 * record.input_tokens, f"{number:016x}")]
        record.input_tokens += 10_000
        delay(record, 0 if head == "same" and number >= 4 else 1000)
    top = diagnosed(records).findings[0]
    assert (top.cause, top.where.template, top.estimated) == ("cache_miss", "t", True)


def test_one_request_is_normal_or_has_its_own_cause():
    records = fleet()
    usual = sorted(records, key=lambda record: record.total_ms)[200]
    pause(records[7], 9000)
    frame = to_frame(records)
    assert explain(usual.record_id, frame).verdict == "normal"
    stalled = explain(records[7].record_id, frame)
    assert (stalled.verdict, stalled.findings[0].cause) == ("system", "stall")
    assert stalled.findings[0].where.replica == records[7].replica
    assert stalled.expected_tpot_ms == pytest.approx(20, rel=0.05)


def test_time_lost_outside_the_gateway_is_a_finding_only_if_it_is_much():
    records = fleet()
    usual = sorted(records, key=lambda record: record.total_ms)[200]
    assert explain(usual.record_id, to_frame(records), (), usual.total_ms + 20).verdict == "normal"
    (found,) = explain(usual.record_id, to_frame(records), (), usual.total_ms + 5000).findings
    assert (found.cause, found.estimated) == ("buffering", True)
    assert "5.00 s" in found.summary


def test_a_request_without_peers_is_judged_by_its_own_signs_alone():
    (record,) = fleet(1)
    assert explain(record.record_id, to_frame([record])).verdict == "insufficient_data"
    delay(record, 20_000, "wait_ms")
    assert explain(record.record_id, to_frame([record])).findings[0].cause == "gateway_queue"


@pytest.fixture(scope="module")
def troubled():
    records = fleet(120, template="t", cached_tokens=90, kv_usage_max=0.95, inflight=2, queue_ms=1)
    for record in records[::7]:
        pause(record, 5000)
    for record in records[1::7]:
        delay(record, 5000)
    for record in records[2::4]:
        slow_down(record, 3)
    for record in records[3::11]:
        record.outcome = "upstream_error"
    return to_frame(records)


_OPTIONAL = sorted(set(NEEDED_COLUMNS) - {"record_id", "started_at"})
_NUMBERS = [name for name in _OPTIONAL if SCHEMA[name].is_numeric()]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    absent=st.sets(st.sampled_from(_OPTIONAL), max_size=25),
    odd=st.dictionaries(st.sampled_from(_NUMBERS), st.sampled_from([0, 1, -5, 10**12]), max_size=5),
    every=st.sampled_from([1, 2, 13]),
    rows=st.sampled_from([1, 13, 40, 120]),
)
def test_any_field_may_be_missing_or_absurd(troubled, absent, odd, every, rows):
    struck = pl.int_range(pl.len()) % every == 0
    frame = troubled.head(rows).with_columns(
        pl.when(struck).then(pl.lit(value, SCHEMA[name])).otherwise(name).alias(name)
        for name, value in odd.items()
    )
    frame = frame.with_columns(pl.lit(None, SCHEMA[name]).alias(name) for name in absent)
    for result in (diagnose(frame), explain(frame["record_id"][0], frame)):
        said = json.dumps([result.headline, *(f.to_json() for f in result.findings)])
        assert not re.search(r"\b(nan|NaN|None|inf|Infinity)\b", said)


def test_a_chosen_replica_is_still_judged_beside_its_peers():
    records = fleet()
    for record in records[1::4]:
        slow_down(record, 3)
    slow, sound = (diagnose(to_frame(records), only=pl.col("replica") == r) for r in ("r1", "r2"))
    assert (slow.requests, len(slow.table), system_causes(slow)) == (100, 100, ["slow_replica"])
    assert system_causes(sound) == []


def test_events_of_several_tokens_are_no_gaps_and_count_in_full_when_usage_is_missing():
    records = fleet()
    for number, record in enumerate(records):
        record.chunks = record.reads = 1 + record.output_tokens // 4
        if number % 7 == 0:
            record.outcome, record.output_tokens = "cancelled", None
    assert system_causes(diagnosed(records)) == []
    for record in records[1::4]:
        slow_down(record, 4)
        record.median_gap_ms = record.max_gap_ms = 320
        record.gaps = [(record.ttft_ms + 320 * n, 320) for n in range(min(8, record.chunks - 1))]
    assert system_causes(diagnosed(records)) == ["slow_replica"]


def test_a_queue_with_no_sign_of_load_is_not_called_overload():
    records = fleet(queue_ms=1)
    for record in records[::10]:
        delay(record, 4000, "queue_ms")
    for record in records:
        record.replica = None
    assert system_causes(diagnosed(records)) == ["unexplained"]


def test_a_rate_limit_inside_a_stream_that_was_retried_is_one():
    records = fleet()
    for record in records[::8]:
        delay(record, 4000, "retry_ms")
        record.failed_attempts = [FailedAttempt("r3", "error_event", 4000, 429)]
    assert system_causes(diagnosed(records)) == ["rate_limited"]


def test_the_suggested_max_tokens_spares_nearly_every_answer():
    records = fleet()
    suggested = re.search(r"max_tokens: (\d+)", diagnosed(records).findings[0].fix)[1]
    assert sum(record.output_tokens > int(suggested) for record in records) <= 4


def test_only_a_young_replica_is_cold():
    records = fleet(every_s=2, replica_age_s=86_400)
    for record in records[201:321:4]:
        slow_down(record, 4)
    assert system_causes(diagnosed(records)) == ["slow_replica"]
    for number, record in enumerate(records[201:321:4]):
        record.replica_age_s = 7 * number % 60
    top = diagnosed(records).findings[0]
    assert (top.cause, top.where.replica) == ("cold_start", "r1")


def test_scattered_delays_and_a_replicas_bad_spell_are_two_findings():
    records = fleet(20_000, every_s=2)
    for record in records[::97]:
        delay(record, 6000)
    for record in records[9001:9241:4]:
        slow_down(record, 5)
    places = {f.cause: f.where.replica for f in diagnosed(records).findings if f.kind == "system"}
    assert places == {"slow_replica": "r1", "unexplained": None}


def test_a_cache_miss_that_doubles_only_the_first_token_is_found():
    records = fleet(60, replicas=1, every_s=2, template="t")
    for number, record in enumerate(records):
        missed = number >= 48
        record.input_tokens, record.cached_tokens = 220, 10 if missed else 212
        record.output_tokens = record.chunks = record.reads = 4
        record.ttft_ms = (650 if missed else 310) + number % 7
        record.total_ms = record.ttft_ms + 235
    assert system_causes(diagnosed(records)) == ["cache_miss"]
