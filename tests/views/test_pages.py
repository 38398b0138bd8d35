"""What the UI's pages say, and where their links lead."""

import html
import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import polars as pl
import pytest

from tailgate.frame import to_frame
from tailgate.record import FleetEvent
from tailgate.report import find
from tailgate.store.records import RecordStore
from tailgate.times import Span
from tailgate.views import pages, timeline
from tests.support.complaints import START, incident, stored, streamed, twenty_minutes
from tests.support.ui import visiting

RECORDED = Path(__file__).parents[1] / "recorded"
RECORDS = twenty_minutes()
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
SEARCH = "/find?q=2026-03-02+10:35-10:45"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("ui") / "t.db", *RECORDS, streamed(1, trace_id=TRACE))


async def read(http, path):
    answer = await http.get(path)
    assert answer.status_code == 200, answer.text
    return html.unescape(answer.text.partition("<body>")[2])


def link(page, words):
    return re.search(rf'href="([^"]*)"[^>]*>{re.escape(words)}<', page)[1]


def listed(page):
    return re.findall(r'<td class="id"><a[^>]*>([^<]*)', page)


async def test_it_opens_on_the_incidents_and_each_leads_to_those_it_harmed(tmp_path, monkeypatch):
    path, now = stored(tmp_path / "t.db", *RECORDS), datetime.now(UTC)
    over = incident("i0", summary="an old fault", began=now, ended=now, closed_at=now)
    worst = [RECORDS[310].record_id, "expired", RECORDS[500].record_id]
    RecordStore(str(path)).save_incidents([over, incident(worst_records=worst)], now)

    def only_the_latest(*asked, latest, frame=RecordStore.frame):
        assert latest == 1
        return frame(*asked, latest=latest)

    async with visiting(path, since="1m") as http:
        with monkeypatch.context() as patch:
            for reader in ("batches", "overlapping", "count_by_hour"):
                patch.delattr(RecordStore, reader)  # they grow with the store
            patch.setattr(RecordStore, "frame", only_the_latest)
            first = await read(http, "/")
        headline = "Replica slow is 4 times slower, since 2 Mar 10:40, still going on."
        assert first.index(headline) < first.index("An old fault")
        assert "Exclude it. <strong>Without the fault, P99 falls from 9.7 s to about 4 s." in first
        own = await read(http, link(first, "See the evidence"))
        assert "A token takes 40 ms there." in own
        searched = await read(http, "/find?q=i1")
        assert ("Read as the incident ID i1." in searched, listed(searched)) == (True, listed(own))
        assert listed(own) == ["r310", "r500"]  # the second came long after what the page draws
        lost_s = [float(each) for each in re.findall(r'"lost">([\d.]+) s', own)]
        assert lost_s == pytest.approx(
            [0.75 * RECORDS[n].decode_ms / 1000 for n in (310, 500)], 0.1
        )
        start, end = dict(parse_qsl(urlsplit(link(own, "Now")).query))["q"].split(" to ")
        assert RECORDS[-1].started_at < datetime.fromisoformat(start) < datetime.fromisoformat(end)
        assert now < datetime.fromisoformat(end)
        everyone = await read(http, link(own, "All requests of that time, the most harmed first"))
        assert "30 of them lost time" in everyone
        assert "slow_replica" in await read(http, link(own, "The report of that time"))
        assert 'href="/incidents/i1"' in await read(http, link(own, "r310"))

        monkeypatch.setattr(pages, "_WATCHED_WITHIN", timedelta(seconds=-5))
        stale = await read(http, "/")
        assert ("Nothing has been watched" in stale, "still going on" in stale) == (True, False)


async def test_without_incidents_it_says_why_and_leads_to_the_report(tmp_path):
    path = stored(tmp_path / "t.db", *RECORDS[:5])
    async with visiting(path) as http:
        assert "Nothing watches these records." in await read(http, "/?utm_source=chat")
        RecordStore(str(path)).save_incidents([], datetime.now(UTC))
        calm = await read(http, "/")
        assert "No incident is open." in calm
        for report in (link(calm, "Open the report"), "/?model=m"):
            assert "Too little to judge" in await read(http, report)


async def test_a_large_stores_report_is_of_its_latest_hours_unless_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "_QUICK_REPORT", 7)
    async with visiting(
        stored(tmp_path / "t.db", *(streamed(1200 * n) for n in range(11)))
    ) as http:
        latest = await read(http, "/report")
        assert "judge: 6 requests" in latest
        whole = await read(http, link(latest, "Report on all of it"))
        assert ("judge: 11 requests" in whole, "store is large" in whole) == (True, False)


@pytest.mark.parametrize(
    ("typed", "reading"),
    [
        ("r300", "Read as the request ID r300."),
        (f"00-{TRACE.upper()}-00F067AA0BA902B7-01", f"Read as the trace ID {TRACE}."),
        ("`r300`", "Read as the request ID r300."),
        (f"projects/bank/traces/{TRACE}", f"Read as the trace ID {TRACE}."),
        ("2026-03-02 10:40-10:45", "as the time 2026-03-02 10:40:00 to 10:45:00 UTC."),
        ("around 21:50", "21:50:00 to 21:51:00 UTC, and searched 30 s before and after it too."),
    ],
)
async def test_the_search_box_says_how_it_read_the_text(store, typed, reading):
    async with visiting(store) as http:
        assert reading in await read(http, f"/find?q={typed}")


async def test_found_requests_are_sorted_and_paged_and_names_narrow_them(store):
    async with visiting(store) as http:
        page = await read(http, link(await read(http, SEARCH), "Started"))
        assert listed(page) == [f"r{number}" for number in range(150, 200)]
        page = await read(http, link(page, "Next"))
        assert (listed(page)[0], "51 to 100 of 301" in page) == ("r200", True)
        page = await read(http, link(page, "Started"))
        assert listed(page)[0] == "r450"
        page = await read(http, link(page, "slow"))
        assert listed(page) == [f"r{number}" for number in range(450, 149, -10)]
        assert re.findall(r'<option value="(good[^"]*)', page) == ["good-0", "good-1", "good-2"]
        assert "The list ends on page 7" in await read(http, f"{SEARCH}&page=9")


@pytest.mark.parametrize(
    ("path", "reason", "way_back"),
    [
        ("/report?model=m&app=chta", "has app “chta”.", "Try app “chat”"),
        (f"{SEARCH}&app=chat&replica=gone", "has replica “gone”.", "Remove replica"),
        (f"{SEARCH}&app=chat&user=nobody", "has user “nobody”.", "Remove user"),
        (f"{SEARCH}&app=chat&since=1h", "is left by since “1h”.", "Remove since"),
    ],
)
async def test_a_filter_that_matches_nothing_is_named(store, path, reason, way_back):
    async with visiting(store) as http:
        page = await read(http, path)
        assert reason in page
        assert "slow_replica" in await read(http, link(page, way_back))


async def test_no_filter_is_blamed_for_a_time_without_requests(store):
    async with visiting(store) as http:
        page = await read(http, "/find?q=2026-03-01+10:40&app=chat")
    assert ("covers 2026-03-02" in page, "Remove app" in page) == (True, False)


async def test_a_refused_request_does_not_hide_the_reports_times(tmp_path):
    refused = streamed(1, model=None, outcome="rejected", status=401)
    async with visiting(stored(tmp_path / "t.db", *RECORDS[:40], refused)) as http:
        assert "Median time" in await read(http, "/report")


@pytest.mark.parametrize(
    "path", ["/report?since=2h&tests=with&refresh=30", "/find?q=10:40&user=u&sort=-ttft&page=2"]
)
async def test_a_shared_link_has_fixed_times_and_every_control(store, path):
    async with visiting(store, app="chat") as http:
        shared = link(await read(http, path), "Link to share")
    asked, kept = (dict(parse_qsl(urlsplit(each).query)) for each in (path, shared))
    for name in ("q",) if "q" in asked else ("since", "until"):
        assert all(datetime.fromisoformat(end).tzinfo for end in kept[name].split(" to "))
        asked.pop(name, None)
    assert kept.items() >= (asked | {"app": "chat", "tz": "UTC"}).items()
    async with visiting(store, tz="Asia/Tokyo") as http:
        assert link(await read(http, f"{shared}&fbclid=1"), "Link to share") == shared


async def test_the_replicas_card_repeats_the_diagnosis_and_blames_none_by_chance(tmp_path):
    def day(slow_minutes):
        """Replica b draws every long answer, which is no fault of its own."""
        for n in range(900):
            tokens = 400 if n % 9 == 1 else 80 + n % 40
            tpot_ms = 40 if n % 3 == 2 and n // 60 in slow_minutes else 10 + n % 7 / 20
            yield streamed(n, replica="abc"[n % 3], output_tokens=tokens, tpot_ms=tpot_ms)

    cards = []
    for slow_minutes in ((), (8, 9)):
        async with visiting(stored(tmp_path / f"{len(cards)}.db", *day(slow_minutes))) as http:
            cards.append((await read(http, "/report")).partition("<h3>Replicas")[2])
            if slow_minutes:
                closer = await read(http, link(cards[1], "Compare the replicas in that time"))
    assert "No finding points at one of these 3 replicas." in cards[0]
    assert re.search(r"Replica c .* 4.0 times .*, from 10:38:\d\d to 10:(39|40)", cards[1])
    assert re.search(r"During the fault:</strong> .* took 40.0 ms, against 10.\d ms", cards[1])
    assert "<td>40.0 ms</td>" in closer.partition("<h3>Replicas")[2]
    assert [re.search(r'replica=(\w)"', card)[1] for card in cards] == ["a", "c"]


async def test_a_search_too_long_to_draw_leads_to_the_timeline_of_its_worst(tmp_path):
    path = stored(tmp_path / "t.db", *RECORDS[:50], streamed(7200, request_id="it", queue_ms=9000))
    async with visiting(path) as http:
        page = await read(http, "/find?q=2026-03-02")
        closer = await read(http, link(page, "See the timeline around the first request below"))
    assert ['id="timeline"' in each for each in (page, closer)] == [False, True]
    assert listed(closer) == ["it"]


def drawn_from_real_vllm(name):
    """Its lanes, the truth, and the fault's true span as shares of the width."""
    frame = pl.read_parquet(RECORDED / f"{name}.parquet").sort("started_at")
    truth = json.loads((RECORDED / f"{name}.json").read_text())
    drawn = timeline.timeline_of(find.attribute(frame), [], find.extent_of(frame), UTC)
    onset, end = (drawn.place(datetime.fromisoformat(truth[key])) for key in ("onset", "end"))
    return drawn.lanes, truth, (onset, end)


def test_a_freeze_of_real_vllm_is_marked_though_nothing_was_streamed():
    lanes, truth, (onset, end) = drawn_from_real_vllm("stall")
    ((replica, freeze),) = [(lane.replica, mark) for lane in lanes for mark in lane.freezes]
    assert replica == truth["place"]["replica"]
    # Answers show only when they end, so the mark is somewhat wider than the freeze.
    assert onset - 0.05 < freeze.start <= onset < end <= freeze.end < end + 0.05


def test_the_prompt_that_held_up_real_vllm_is_named_where_the_harm_begins():
    lanes, _, (onset, end) = drawn_from_real_vllm("prefill_interference")
    (label,) = [mark for lane in lanes for mark in lane.labels]
    assert label.text == "24,087-token prompt"
    assert onset - 0.01 < label.start < end


def test_no_prompt_is_marked_beside_a_slow_replica_of_real_vllm():
    lanes, _, _ = drawn_from_real_vllm("slow_replica")
    assert [lane.labels for lane in lanes] == [[], []]
    assert sum(bar.is_long_prompt for lane in lanes for bar in lane.bars) <= 3


def test_a_timeline_marks_long_prompts_freezes_and_restarts(monkeypatch):
    def silent(at_s, replica, from_s):
        gap = {"gaps": [(1000 * (from_s - at_s), 3000.0)], "max_gap_ms": 3000.0}
        return streamed(at_s, replica=replica, output_tokens=1000, **gap)

    records = [streamed(n / 2, replica="calm") for n in range(40)]
    records += [silent(n, "frozen", 5) for n in range(4)]
    records += [silent(0, "calm", 5), streamed(1, replica="calm", output_tokens=1000)]
    records.append(long := streamed(10, replica="calm", input_tokens=30_000))
    table = find.attribute(to_frame(records))
    restart = {"event_id": "e", "gateway": "g", "kind": "restarted", "pool": "p", "replica": "down"}
    events = [FleetEvent(at=START + timedelta(seconds=15), **restart)]
    span = Span(START, START + timedelta(seconds=20))

    frozen, calm, down = timeline.timeline_of(table, events, span, UTC, "frozen").lanes
    (freeze,) = frozen.freezes
    assert (freeze.start, freeze.end) == pytest.approx((0.25, 0.4))
    assert (freeze.text, calm.freezes, frozen.rows) == ("no tokens for 3.00 s", [], 4)
    assert down.events == [timeline.Mark(0.75, 0.75, "restarted")]

    held_up = table.with_columns(cause=pl.lit("prefill_interference"), harm=1.0)
    assert timeline.timeline_of(held_up, events, span, UTC, "frozen").lanes[0].freezes == []

    monkeypatch.setattr(timeline, "_MOST_BARS", 5)
    thinned = timeline.timeline_of(table, events, span, UTC)
    assert thinned.undrawn >= 38
    prompts = [bar for bar in thinned.lanes[0].bars if bar.is_long_prompt]
    assert [(bar.record_id, bar.start) for bar in prompts] == [(long.record_id, 0.5)]
