"""`tailgate report`, from a store to each of its forms."""

import html
import json
import re
import stat
from datetime import UTC, timedelta
from pathlib import Path

import polars as pl
import pytest
from msgspec.structs import replace

from tailgate.config import ConfigError
from tailgate.errors import StoreError
from tailgate.frame import SCHEMA
from tailgate.record import COLUMNS, JSON_COLUMNS, Record
from tailgate.report.build import load_report
from tailgate.report.contents import Pseudonyms
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.views.html import report_html
from tests.report.command import as_json, flowed, run
from tests.report.stores import DROP_AT, REQUESTS, story, write_store
from tests.report.tables import START

SETTINGS = """
prices: {"*": {input: 3, cached: 0.3, cache_write: 3.75, output: 15}}
slos: {interactive: {tpot: 50ms}}
templates: {t-3f9c0a17be: claims-agent}
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("story"), story())


@pytest.fixture(scope="module")
def settings(store):
    (path := store.with_name("t.yaml")).write_text(SETTINGS)
    return path


def test_json_stays_pure_beside_the_page_and_its_keys_are_described(store, settings, tmp_path):
    found = as_json(store, "--config", settings, "--html", tmp_path / "r.html")
    assert list(found)[:4] == ["requests", "verdict", "shape", "findings"]
    assert (found["requests"], found["verdict"], found["shape"]) == (600, "system", "two_groups")
    top = found["findings"][0]
    assert (top["cause"], top["where"]["replica"]) == ("slow_replica", "pod-3")
    assert found["models"][0]["details"]["histogram"]["switch"]["values"] == ["pod-3"]
    assert [event["kind"] for event in found["timeline"]["events"]][:2] == ["joined", "ejected"]
    assert found["cost"]["total"] > 0
    assert 0.8 < found["slos"][0]["attainment"] < 0.95
    assert found["headline"] in html.unescape((tmp_path / "r.html").read_text())
    page = (Path(__file__).parents[2] / "docs" / "report.md").read_text()
    keys = {*found, *found["models"][0], *found["models"][0]["details"], *found["cache"]}
    assert keys - set(re.findall(r"`(\w+)`", page)) == set()


def test_the_terminal_leads_with_the_verdict_and_fits_80_columns(store):
    text = run(store)
    assert text.startswith("The system is at fault")
    *lines, command = text.splitlines()
    assert max(map(len, lines)) <= 80
    assert re.fullmatch(rf"next +tailgate explain rec\d+ --records {store} --tz UTC", command)
    assert "\x1b" not in text
    assert re.search(r"when since 09:00:\d\d, and still going on", flowed(text))
    assert re.search(r"harm It cost \S+ min in all\. A fix would take P95 from", flowed(text))
    assert "t-3f9c0a17be (app agent, qwen, about 4,000 tokens, seen from 09:00:0" in flowed(text)
    assert "Hit rate fell from 95% to 0% at 09:07:0" in flowed(text)
    assert "changes on every call (system prompt, about 120 bytes in)" in flowed(text)


def test_a_change_just_before_since_is_found_at_its_own_moment(store):
    found = as_json(store, "--since", (START + timedelta(seconds=DROP_AT + 20)).isoformat())
    change = found["models"][0]["details"]["change"]
    assert (found["requests"], change["against"]) == (160, "previous_period")
    assert change["what"] == "speed"
    assert "09:06:55" < change["at"][11:] < "09:07:05"
    assert found["cache"]["templates"][0]["drop"]["from"] < found["from"]


def test_a_template_is_shown_and_selected_by_its_given_name(store, settings):
    by_name = as_json(store, "--config", settings, "--template", "claims-agent")
    assert [row["template"] for row in by_name["cache"]["templates"]] == ["claims-agent"]
    assert by_name["requests"] == as_json(store, "--template", "t-3f9c0a17be")["requests"] > 200


def test_load_tests_count_towards_slos_and_templates_only_when_selected(tmp_path, settings):
    records = story()[:200]
    tests = [replace(record, source="load", run="bench") for record in records[:120]]
    store = write_store(tmp_path, [*tests, *records[120:]])
    for flags, counted in (((), 80), (("--run", "bench"), 120)):
        found = as_json(store, "--config", settings, *flags)
        assert found["slos"][0]["requests"] == found["cache"]["requests"] == counted


@pytest.mark.parametrize(
    ("requests", "flags", "message"),
    [
        (0, (), "There are no records yet"),
        (5, ("--app", "typo"), "No request matches these filters. The records run from 2026-03-02"),
        (5, (), "Too little to judge: 5 requests"),
        (1, (), "Too little to judge: 1 request"),
        (5, ("--aggregate-only",), "Only 5 requests"),
    ],
)
def test_too_little_gets_a_plain_message(tmp_path, requests, flags, message):
    store = write_store(tmp_path, story()[:requests])
    assert flowed(run(store, *flags, "--html", tmp_path / "r.html")).startswith(message)
    assert message in (tmp_path / "r.html").read_text()
    found = as_json(store, *flags)
    assert (found["verdict"], found["findings"]) == ("insufficient_data", [])


@pytest.mark.parametrize("flags", [(), ("--aggregate-only",)])
@pytest.mark.parametrize("kept", [("output_tokens", "total_ms"), ("total_ms",), ()])
def test_a_log_with_few_columns_says_less(tmp_path, kept, flags):
    records = [
        Record(**{name: getattr(record, name) for name in ("record_id", "started_at", *kept)})
        for record in story()[:300]
    ]
    store = write_store(tmp_path, records)
    found = as_json(store, "--html", tmp_path / "r.html", *flags)
    assert found["verdict"] == ("system" if "output_tokens" in kept else "insufficient_data")
    assert found["cache"] is None
    for text in (run(store, *flags), (tmp_path / "r.html").read_text()):
        assert "--enable-prompt-tokens-details" in text
        assert not re.search(r"\b(None|nan)\b(?! of)", text)


def test_names_cannot_steer_the_terminal(tmp_path):
    text = run(write_store(tmp_path, story(lambda kind, plain: f"[red]\x1b[2J\r{plain}")))
    assert r"[red]\x1b[2J\rpod-3" in text
    assert text.replace("\n", "").isprintable()


def test_aggregate_only_lets_no_name_and_no_single_request_out(tmp_path, settings):
    items = list(story(lambda kind, plain: f"sekret-{kind}-{plain}"))
    rare = {"app": "sekret-rare", "replica": "sekret-rare", "template": "sekret-rare"}
    items[3] = replace(items[3], **rare, total_ms=987_654.0, output_tokens=54_321)
    items[4] = replace(items[4], model="sekret-rare")
    store = write_store(tmp_path, items, "sekret.db")
    flags = ("--aggregate-only", "--config", settings, "--run", "sekret-run-monday")
    flags += ("--since", "2026-03-02T09:00:02")
    text = run(store, *flags, "--html", tmp_path / "r.html", "--names", tmp_path / "key.json")
    document = run(store, *flags, "--json")
    for form in (text, document, (tmp_path / "r.html").read_text()):
        assert not re.findall(rf"(?i).{{0,20}}(?:sekret|{tmp_path.name}).{{0,20}}", form)
        assert not re.search(r"987,?654|16\.5 min|54,?321|[AT]#3|M#2", form)
    found, key = json.loads(document), json.loads((tmp_path / "key.json").read_text())
    assert key[found["findings"][0]["where"]["replica"]] == "sekret-replica-pod-3"
    assert stat.S_IMODE((tmp_path / "key.json").stat().st_mode) == 0o600
    details = found["models"][0]["details"]
    groups = (details["scatter"]["cells"], details["histogram"]["bins"], details["replicas"])
    assert all(min(row["requests"] for row in rows) >= 10 for rows in groups)
    assert found["slowest"] == []
    assert "sekret-replica-pod-3" in run(store, "--json")


def test_replacing_names_changes_no_finding(store):
    real, hidden = (as_json(store, *flags)["findings"] for flags in ((), ("--aggregate-only",)))
    assert [(f["cause"], f["share"]) for f in hidden] == [(f["cause"], f["share"]) for f in real]


def test_any_text_column_is_hidden_unless_it_holds_our_own_words():
    texts = [name for name in COLUMNS if SCHEMA[name] == pl.String and name not in JSON_COLUMNS]
    frame = Pseudonyms().frame(pl.DataFrame({name: ["sekret", None] for name in texts}))
    assert "sekret" not in frame.write_csv()


def test_points_and_the_slowest_link_where_the_caller_says(store):
    report = load_report(RecordStore(str(store)), Selection(), UTC)
    linked = re.findall(r'<a href="/r/(\w+)"', report_html(report, link=lambda id: f"/r/{id}"))
    assert len(linked) == REQUESTS + len(report.slowest)
    assert set(re.findall(r'href="(.)', report_html(report))) == {"#", "d"}


def test_bad_files_are_named_and_nothing_is_overwritten(store, tmp_path):
    for flags, message in (
        (("--html", store), "already uses that file"),
        (("--html", f"{store}.key"), "already uses that file"),
        (("--html", tmp_path), "is a folder"),
        (("--html", tmp_path / "no" / "r.html"), "cannot be written"),
        (("--html", "--json"), "needs a file name"),
        (("--names", tmp_path / "key.json"), "give both"),
        (("--aggregate-only", "--names", tmp_path / "a", "--html", tmp_path / "a"), "already uses"),
    ):
        with pytest.raises(ConfigError, match=message):
            run(store, *flags)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "notes.txt").write_text("no store" * 100)
    with pytest.raises(StoreError, match=r"notes\.txt"):
        run(tmp_path / "notes.txt")


def test_a_key_to_the_names_that_replaces_a_file_is_private_too(store, tmp_path):
    (key := tmp_path / "key.json").touch()
    key.chmod(0o644)
    run(store, "--aggregate-only", "--names", key)
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
