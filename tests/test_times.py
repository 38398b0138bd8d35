import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgate.config import ConfigError
from tailgate.times import (
    parse_moment,
    parse_period,
    parse_search,
    parse_span,
    parse_zone,
    zone_name,
)

PARIS = ZoneInfo("Europe/Paris")
NOW = datetime(2026, 12, 25, 11, tzinfo=UTC)  # a Friday, and noon in Paris

SPELLINGS = {
    "2026-12-25T09:40": [
        *("10:40", " 10:40\u00a0AM ", "10:40am", "10:40 a.m.", "today at 10:40", "friday 10:40"),
        *("9:40 UTC", "09:40Z", "11:40+02:00", "4:40 america/new_york", "04:40 -0500"),
        *("1:40 PST", "around 10:40", "2026-12-25T04:40-05:00", "2026-12-25 04:40:00-05:00"),
        *("2026-12-25T10:40", "2026-12-25 10:40:00", "2026-12-25T09:40:00.000Z", "20261225T1040"),
        *("25 Dec 2026 10:40", "December 25th, 2026 at 10:40", "25 dec 10:40", "25.12.2026 10:40"),
        *("12/25/2026 10:40 AM", "Fri Dec 25 09:40:00 UTC 2026", "25/Dec/2026:10:40:00 +0100"),
        *("Fri, 25 Dec 2026 09:40:00 GMT", "1798191600", "1798191600000", "@1798191600.0"),
        *('"10:40"', "[2026-12-25 10:40:00]", "approx. 10:40", "10\N{FULLWIDTH COLON}40"),
        *("2026-12-25T11:40:00 02:00", "25 Dec 2026 04:40:00 -05:00", "last 80 minutes"),
        *("80m", "1h20m", "1 hour 20 minutes ago", "80 min ago", "-80m", "now-80m", "4800"),
    ],
    "2026-12-24T09:40": ["yesterday 10:40", "10:40 Yesterday", "thu 10:40"],
    "2026-12-24T21:40": ["22:40", "10:40pm"],
    "2026-12-24T23:00": ["today", "2026-12-25", "20261225", "12am", "0:00"],
    "2025-12-25T23:00": ["26 Dec"],
    "2026-12-25T11:00": ["now", "12:00", "12pm"],
    "2026-10-25T00:30": ["2026-10-25T02:30+02:00"],
    "2026-02-01T23:00": ["02/02/2026"],
}


@pytest.mark.parametrize(("text", "utc"), [(t, u) for u, ts in SPELLINGS.items() for t in ts])
def test_spellings(text, utc):
    assert parse_moment(text, PARIS, NOW) == datetime.fromisoformat(utc + "Z")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10:40", 60), ("10:40:05", 1), ("10am", 3600), ("2h", 0), ("25 Oct 2026", 25 * 3600)],
)
def test_a_span_is_as_long_as_its_spelling_is_vague(text, seconds):
    start, end = parse_span(text, PARIS, NOW)
    assert (end - start).total_seconds() == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("01/02/2026", "ambiguous; write 2026-01-02 or 2026-02-01"),
        ("1.2. 10:40", "ambiguous; write 2026-01-02 or 2026-02-01"),
        ("2026-10-25 02:30", r"repeats that hour in Europe/Paris; write .*\+02:00 or .*\+01:00"),
        ("2026-03-29 02:30", "ambiguous, as daylight saving skips"),
        ("10.40", "ambiguous; write 10:40"),
        ("10:40-10:45", "is a range"),
        *((text, "is no time") for text in ("t1", "may", "2026-12", "a-1", "r300", "utc", "5th")),
        *((text, "is no time") for text in ("10:40 10:45", "10:40/10:45")),
        ("10:40 -10:45", "is a range"),
        ("6M", "minutes or months"),
        ("10:40 Mars/Olympus", "no time zone"),
        *((text, "is no time") for text in ("", "soon", "25:00", "13pm", "30 Feb", "10:40 BST")),
        *((text, "is no time") for text in ("0001-01-01", "9999-12-31", "1h" * 999, "10:4")),
    ],
)
def test_what_cannot_be_told_is_named(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_moment(text, PARIS, NOW)


@pytest.mark.parametrize(
    ("text", "start", "minutes"),
    [
        *(
            (text, "25T09:40", 5)
            for text in ("10:40-10:45", "10:40 \N{EN DASH} 10:45", "80m to 75m")
        ),
        *((text, "25T09:40", 5) for text in ("between 10:40 and 10:45", "9:40-9:45 UTC")),
        ("2026-12-25T10:40-10:45", "25T09:40", 5),
        ("2026-12-25T04:40-05:00 to 2026-12-25T04:45-05:00", "25T09:40", 5),
        *((f"10:40{dash}10:45", "25T09:40", 5) for dash in (" -", "- ", "~", " -> ", " till ")),
        *((f"10:40{dash}10:45", "25T09:40", 5) for dash in "\N{EM DASH}\N{MINUS SIGN}"),
        *((f"11:40-11:45 {zone}", "25T09:40", 5) for zone in ("EET", "+02:00", "UTC+2")),
        *((text, "25T09:40", 5) for text in ("1:40 PST to 1:45", "4:40-4:45 America/New_York")),
        *((text, "24T09:40", 5) for text in ("10:40-10:45 yesterday", "10:40 to 10:45 on 24 Dec")),
        *((text, "25T10:00", 60) for text in ("last 60 minutes", "the past hour", "since 11:00")),
        ("11:00-now", "25T10:00", 60),
        ("monday to tuesday", "20T23:00", 2 * 24 * 60),
        ("9:40-9:45pm yesterday", "24T20:40", 5),
        ("yesterday 10:40-10:45", "24T09:40", 5),
        ("9:40-9:45pm", "24T20:40", 5),
        ("11:55-12:10", "25T10:55", 15),
        ("23:50-00:10", "24T22:50", 20),
        ("from 11:00 to now", "25T10:00", 60),
        ("around 21:50", "24T20:50", 1),
    ],
)
def test_a_search_takes_a_range(text, start, minutes):
    begins = datetime.fromisoformat(f"2026-12-{start}Z")
    assert parse_search(text, PARIS, NOW) == (begins, begins + timedelta(minutes=minutes))


@pytest.mark.parametrize(
    ("text", "message"),
    [("485", "only a number"), ("123456789", "only a number"), ("10:40-05:00", "ends before it")],
)
def test_a_search_guesses_at_nothing(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_search(text, PARIS, NOW)


@given(st.lists(st.sampled_from([*"0129:/.-+ tTzh²", "2026", "dec", "pm", "ago", "utc", "30"])))
def test_any_text_is_a_time_or_a_plain_error(pieces):
    with suppress(ConfigError):
        assert parse_moment("".join(pieces), PARIS, NOW).utcoffset() == timedelta()
    with suppress(ConfigError):
        start, end = parse_search("".join(pieces), PARIS, NOW)
        assert start <= end


@given(st.integers(0, 4 * 10**15), st.sampled_from(["UTC", "Asia/Kolkata", "America/St_Johns"]))
def test_iso_times_come_back_exactly(microseconds, name):
    moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)
    assert parse_moment(moment.astimezone(ZoneInfo(name)).isoformat(), PARIS, NOW) == moment


def test_a_period_may_end_later_today_but_not_before_it_starts():
    names = ("from", "to")
    hour = timedelta(hours=1)
    assert parse_period("11:00", "13:00", PARIS, NOW, names) == (NOW - hour, NOW + hour)
    for since, until in (("11:00", "10:00"), ("1h", "2h")):
        with pytest.raises(ConfigError, match="is not before to"):
            parse_period(since, until, PARIS, NOW, names)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("europe/PARIS", "Europe/Paris"),
        ("America/New York", "America/New_York"),
        ("utc", "UTC"),
        ("+02:00", "UTC+02:00"),
        ("UTC-5", "UTC-05:00"),
        ("+0530", "UTC+05:30"),
    ],
)
def test_zones(text, name):
    assert zone_name(parse_zone(text)) == name


@pytest.mark.parametrize("text", ["Paris", "Europe", "+24:00", "../x", "a\0"])
def test_an_unknown_zone_is_refused(text):
    with pytest.raises(ConfigError, match="no time zone"):
        parse_zone(text)


@pytest.mark.parametrize(("setting", "hours"), [("Asia/Tokyo", 9), (":UTC", 0), ("XYZ-3", 3)])
def test_without_a_name_the_zone_is_the_machines(setting, hours):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", setting)
        time.tzset()
        offset = NOW.astimezone(parse_zone(None)).utcoffset()
    time.tzset()
    assert offset == timedelta(hours=hours)
