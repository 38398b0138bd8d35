"""No text field takes a prompt from a file."""

import json
from pathlib import Path

import polars as pl
import pytest

from tailgate.frame import SCHEMA
from tailgate.record import JSON_COLUMNS
from tests.support.records import record

TEXT_FIELDS = [name for name, kind in SCHEMA.items() if kind == pl.String]
CODES = ["operation", "dialect", "finish_reason", "error_reason", "miss_reason", "mode", "engine"]
PROMPTS = [
    "raise the limit of SECRET today",
    "Who is SECRET?",
    "Block SECRET now.",
    "SECRET请把我的信用卡额度提高到五万元",
    "SECRET" * 50,
]


def holding(text, fields):
    nested = {
        "replica_labels": {"note": text, text: "x"},
        "failed_attempts": [{"replica": "a", "reason": text, "ms": 1}],
        "prefix": [[64, text]],
    }
    return {name: nested.get(name, text) if name in JSON_COLUMNS else text for name in fields}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def assert_no_secret(ran):
    assert ran.code == 0, ran.text
    assert "may hold prompts" in ran.text and "SECRET" not in ran.text
    assert not any(b"SECRET" in file.read_bytes() for file in Path().glob("tailgate.db*"))


@pytest.mark.parametrize("prompt", PROMPTS)
def test_in_a_foreign_log(desk, prompt):
    row = {"output_tokens": 7, "total_ms": 100}
    assert_no_secret(desk.take(lines(row | holding(prompt, TEXT_FIELDS))))
    assert len(desk.stored()) == 1


def test_a_column_of_prompts_loses_its_shorter_values_too(desk):
    log = "operation,app,output_tokens,total_ms\nSECRET,SECRET,7,1\ncall me,Who is it?,7,2\n"
    assert_no_secret(desk.take(log))


def test_in_an_export_only_the_value_goes(desk):
    clean = record(operation="chat", changed_part="message 3", app="one of a client's long names?")
    edited = record().to_json() | holding(PROMPTS[0], [*CODES, "user", "trace_id", "prefix"])
    assert_no_secret(desk.take(lines(clean.to_json(), edited | {"app": PROMPTS[-1]})))
    stored = {row["record_id"]: row for row in desk.stored()}
    assert len(stored) == 2 and stored[clean.record_id] == clean.to_json()


def test_in_spans(desk):
    names = ("gen_ai.request.id", "gen_ai.request.model", "host.name")
    span = {
        "name": "llm_request",
        "traceId": "a" * 32,
        "spanId": "b" * 16,
        "startTimeUnixNano": 1772359200 * 10**9,
        "endTimeUnixNano": 1772359201 * 10**9,
        "attributes": [{"key": name, "value": {"stringValue": PROMPTS[0]}} for name in names],
    }
    assert_no_secret(desk.take(lines({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})))
    assert len(desk.stored()) == 1


def test_names_as_people_give_them_are_kept(desk):
    names = {
        "operation": "chat.completions",
        "model": "meta-llama/Llama-3.1-8B-Instruct:latest",
        "app": "Zürich Mobile Banking",
        "pool": "客服系统",
        "replica": "10.0.0.1:8000, 10.0.0.2:8000",
        "request_id": "req_01H/x+y=",
    }
    log = lines(names | {"output_tokens": 7, "total_ms": 100})
    assert desk.values(log, " ".join(names)) == [tuple(names.values())]


@pytest.mark.parametrize(
    "name",
    [
        "中国工商银行信用卡智能客服系统",
        "カスタマーサポートチャットボット",
        "ระบบบริการลูกค้าอัตโนมัติ",
        "خدمة العملاء",
        "ग्राहक सेवा",
        "R&D / Risk & Compliance - EU",
        "Yahoo! Finance",
        "Acme Inc.",
        "🏦 Mobile Banking | iOS 🚀",
    ],
)
def test_a_name_may_be_in_any_script_and_have_symbols(desk, name):
    assert desk.values(lines({"app": name, "output_tokens": 7, "total_ms": 1}), "app") == [(name,)]


def test_a_prompt_among_names_goes_alone(desk):
    apps = ["loans", "客服系统", *[PROMPTS[0]] * 3]
    rows = ({"app": app, "output_tokens": 7, "total_ms": n + 1} for n, app in enumerate(apps))
    assert_no_secret(desk.take(lines(*rows)))
    assert [row["app"] for row in desk.stored()] == ["loans", "客服系统", None, None, None]
