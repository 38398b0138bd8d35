"""The cache section where the engine gives no cached counts."""

import numpy as np
import pytest
from msgspec.structs import replace

from tailgate.report import cache
from tests.report.command import as_json, flowed, run
from tests.report.stores import DROP_AT, story, write_store


def stock(record, **fields):
    """Nineteen twentieths of a prompt are its template's."""
    (_, start), (_, template), (_, end) = record.prefix
    unknown = {"cached_tokens": None, "cache_write_tokens": None, "cache": "unknown"}
    prefix = [(32, start), (15_200, template), (16_000, end)]
    return replace(record, **(unknown | {"engine": "vllm", "prefix": prefix} | fields))


@pytest.mark.parametrize("compared", [600, 100])
def test_a_broken_prefix_shows_however_few_fingerprints_are_read(tmp_path, monkeypatch, compared):
    monkeypatch.setattr(cache, "MOST_COMPARED", compared)
    store = write_store(tmp_path, [stock(record) for record in story()[:600]])
    section = as_json(store)["cache"]
    assert section["estimated_requests"] == section["requests"] == 600
    broken, steady = section["templates"]
    assert (broken["app"], steady["drop"]) == ("agent", None)
    assert steady["hit_rate"] == pytest.approx(0.95, abs=0.02)
    drop = broken["drop"]
    assert (drop["from"][11:18], drop["why"]["pattern"]) == ("09:07:0", "every_call")
    assert drop["baseline"] > 0.9 > 0.05 > drop["hit_rate"]
    assert "these are estimates" in flowed(run(store))


def test_the_engines_counters_show_what_it_was_sent_and_did_not_keep(tmp_path):
    rng = np.random.default_rng(0)

    def templates(late_rate, name):
        records = [
            stock(
                r,
                replica="r",
                engine_hit_rate=(0.9 if n < 300 else late_rate) * rng.uniform(0.8, 1.1),
            )
            for n, r in enumerate(story()[:DROP_AT])
        ]
        return as_json(write_store(tmp_path, records, name))["cache"]["templates"]

    assert [template["drop"] for template in templates(0.9, "kept.db")] == [None, None]
    for template in templates(0.2, "evicted.db"):
        assert template["drop"]["hit_rate"] == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("fields", [{"engine": None, "is_provider": True}, {"prefix": None}])
def test_nothing_is_guessed_at_a_provider_or_without_fingerprints(tmp_path, fields):
    records = [stock(record, **fields) for record in story()[:100]]
    assert as_json(write_store(tmp_path, records))["cache"] is None


@pytest.mark.parametrize("flags", [(), ("--since", "2026-03-02T09:09:00")])
def test_one_templates_misses_lower_the_counters_and_accuse_no_other(tmp_path, flags):
    """Even where the gateway gives no reason for them."""
    records = [
        stock(record, miss_reason=None, engine_hit_rate=0.93 if n < DROP_AT else 0.45)
        for n, record in enumerate(story()[:600])
    ]
    on_one = [replace(record, replica="r") for record in records]
    broken, steady = as_json(write_store(tmp_path, on_one), *flags)["cache"]["templates"]
    assert (broken["app"], broken["drop"]["from"][11:18]) == ("agent", "09:07:0")
    assert steady["drop"] is None
