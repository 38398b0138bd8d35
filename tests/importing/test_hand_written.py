"""Files in our own format that a person wrote or trimmed."""

import json
from pathlib import Path

import pytest

from tailgate.gateway.headers import Pseudonyms
from tests.support.commands import tailgate

TIMED = {"started_at": "2026-03-01T10:00:00Z", "output_tokens": 11, "total_ms": 1100}
OWN = TIMED | {"record_id": "a", "source": "load", "outcome": "ok"}


def line(row, **more):
    return json.dumps(row | more) + "\n"


def test_it_keeps_its_ids_and_source_and_the_rest_is_derived(desk):
    log = line(OWN, ttft_ms=100, input_tokens=10, cached_tokens=8, template="loan summary")
    fields = "record_id source template decode_ms tpot_ms cache"
    assert desk.values(log, fields) == [("a", "load", "loan summary", 1000, 100, "hit")]


@pytest.mark.parametrize("row", [OWN, TIMED | {"record_id": "a"}])
def test_names_become_fingerprints_and_fingerprints_stay(desk, row):
    (stored,) = desk.values(line(row, user="alice", session="ab" * 12), "user session")
    assert stored == (
        Pseudonyms(Path("tailgate.db.key").read_bytes().strip()).of("alice"),
        "ab" * 12,
    )
    assert "1 request " in tailgate("find", "--user", "alice").text


def test_another_programs_hex_ids_are_not_taken_for_fingerprints(desk):
    assert desk.values(line(TIMED, user="ab" * 12), "user") != [("ab" * 12,)]


def test_a_very_long_name_is_found_again(desk):
    desk.take(line(TIMED, user="é" * 300))
    assert "1 request " in tailgate("find", "--user", "é" * 300).text


def test_a_contradiction_is_named(desk):
    assert "line 1: it ends before it starts" in desk.refusal(line(OWN, total_ms=-9))


def test_a_numbered_row_can_be_explained_by_its_number(desk):
    desk.take(line(TIMED, record_id=17))
    assert "Request 17: ok" in tailgate("explain", "17").text


@pytest.mark.parametrize(
    ("more", "stage"),
    [
        ({}, "upstream 1.10 s 100%"),
        (
            {"record_id": "a", "ttft_ms": 100, "upstream_ttft_ms": 100, "tpot_ms": 100},
            "decode 1.00 s",
        ),
    ],
)
def test_the_waterfall_covers_the_whole_time(desk, more, stage):
    desk.take(line(TIMED, request_id="it", **more))
    assert stage in " ".join(tailgate("explain", "it").text.split())


def test_why_one_of_our_names_was_ignored_is_said_and_the_flag_works(desk):
    log = line(TIMED, template="loan summary", kv_usage=97)
    said = desk.take(log, "--dry-run").text
    assert "pass --map template=template" in said
    assert "kv_usage was ignored: none of its values is a share from 0 to 1" in said
    assert desk.values(log, "template", "--map", "template=template") == [("loan summary",)]


def test_a_thinking_budget_is_thinking_and_a_hard_space_a_space(desk):
    log = line(TIMED, thinking=1024, app="help\u00a0desk")
    assert desk.values(log, "thinking app") == [("on", "help desk")]


def test_a_list_takes_numbers_in_quotes_and_says_that_it_must_be_json(desk):
    row = {"total_ms": 900, "output_tokens": 5, "gaps": [["10", "2.5"]]}
    refusal = desk.refusal(f"{json.dumps(row)}\n{json.dumps(row | {'gaps': 'two'})}")
    assert "line 2: gaps is 'two', not JSON as in an export" in refusal
    assert desk.values(json.dumps(row), "gaps") == [([[10, 2.5]],)]
