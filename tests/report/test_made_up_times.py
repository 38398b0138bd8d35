"""A log without timestamps says nothing of when."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from tests.report.command import as_json, flowed, run
from tests.report.stores import REQUESTS, story, write_store
from tests.support.complaints import tailgate, tailgate_json

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
OF_TIME = r"1970|\d\d:\d\d|over time|What changed|Nothing changed|all streams|same minutes|fell"


@pytest.fixture(scope="module")
def untimed():
    return [
        replace(record, record_id=f"log{n}", started_at=EPOCH + timedelta(seconds=n))
        for n, record in enumerate(story()[:REQUESTS])
    ]


@pytest.fixture(scope="module")
def store(tmp_path_factory, untimed):
    return write_store(tmp_path_factory.mktemp("log"), untimed)


@pytest.mark.parametrize("flags", [(), ("--aggregate-only",)])
def test_the_report_says_so_and_keeps_the_rest(store, tmp_path, flags):
    text = run(store, *flags, "--html", tmp_path / "r.html")
    page = re.sub(r"(?s)<style.*?</style>|<[^>]*>", " ", (tmp_path / "r.html").read_text())
    for form in (text, page):
        assert "times made up" in flowed(form)
        assert "slow_replica" in form
        assert not re.findall(OF_TIME, flowed(form.replace(str(store), "")))
    found = as_json(store, *flags)
    assert (found["times_made_up"], found["from"], found["timeline"]) == (True, None, None)
    assert found["models"][0]["details"]["change"] is None
    assert found["findings"][0]["cause"] == "slow_replica"
    assert "1970-" not in str(found)


def test_beside_real_records_it_can_be_left_out(tmp_path, untimed):
    store = write_store(tmp_path, [*untimed[:100], *story()[:100]])
    assert "--since 1972-01-01" in flowed(run(store))
    found = as_json(store, "--since", "1972-01-01")
    assert (found["requests"], found["times_made_up"]) == (100, False)
    assert found["models"][0]["details"]["change"]["against"] == "earlier_half"


def test_explain_says_so_and_names_no_neighbours(store, untimed):
    slow = next(record.record_id for record in untimed[300:] if record.replica == "pod-3")
    assert "The times are made up" in tailgate("explain", slow, "--records", str(store)).out
    found = tailgate_json("explain", slow, "--records", str(store))
    assert found["neighbours"] is None
    assert found["findings"]
    assert not any({"from", "to"} & finding["where"].keys() for finding in found["findings"])


def test_find_says_that_they_have_no_time(tmp_path, untimed):
    user = "0" * 24
    records = [replace(record, user=user) for record in (*untimed[:3], *story()[:2])]
    only, mixed = write_store(tmp_path, records[:3], "only.db"), write_store(tmp_path, records)
    for store, summary in (
        (only, "3 requests with no time, from a log without timestamps."),
        (mixed, "5 requests from 2026-03-02 09:00:00 to 09:00:01 UTC, but for 3 with no time."),
    ):
        find = ("find", "--records", store, "--tz", "UTC")
        listed = tailgate(*find, "--user", user).out
        assert listed.startswith(summary)
        assert (listed.count("\nno time "), "1970-" in listed) == (3, False)
        assert tailgate_json(*find, "--user", user)["times_made_up"]
        around = tailgate_json(*find, "--around", "1970-01-01 00:00")
        assert around["requests"] == 0
        assert "holds requests that have no time" in around["summary"]
    assert "covers 2026-03-02 09:00:00 to 09:00:01 UTC." in around["summary"]
    assert not tailgate_json(*find, "--around", "2026-03-02 09:00")["times_made_up"]


def test_records_with_one_id_are_not_told_as_tries_with_pauses(tmp_path, untimed):
    store = write_store(tmp_path, [replace(record, request_id="same") for record in untimed[:3]])
    found = tailgate_json("explain", "same", "--records", store)
    assert (len(found["records"]), len(found["tries"])) == (3, 1)


def test_a_replay_takes_the_records_that_have_times(tmp_path, untimed):
    store = write_store(tmp_path, [*untimed[:7], *story()[:4]])
    replay = ("load", "replay", "--url", "http://127.0.0.1:1", "--model", "qwen", "--dry-run")
    assert tailgate_json(*replay, "--records", store)["planned"]["requests"] == 4
    plan = tailgate_json(*replay, "--records", store, "--until", "1972-01-01")
    assert (plan["planned"]["requests"], "1970-" in plan["description"]) == (7, False)
