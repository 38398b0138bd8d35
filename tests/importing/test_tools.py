"""Files that real tools wrote. Each is held against the tool's own summary.

Those in tools/ come from short runs against vLLM on a CPU, paced like a GPU: `vllm bench serve`,
GuideLLM 0.8.1, AIPerf 0.13.0, LiteLLM's proxy and OpenTelemetry's OpenAI instrumentation. Some
prompts were too long for the model, so that each file has failures.
"""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from tests.sim.helpers import shared_file
from tests.support.commands import tailgate

TOOLS = Path(__file__).parent / "tools"


def saved(name):
    text = gzip.decompress((TOOLS / f"{name}.gz").read_bytes())
    return [*map(json.loads, text.splitlines())] if name.endswith("l") else json.loads(text)


def imported(desk, path):
    ran = tailgate("import", path)
    assert ran.code == 0, ran.text
    return desk.stored()


def succeeded(rows, field):
    return [row[field] for row in rows if row["outcome"] == "ok"]


def assert_not_stored(*texts):
    stored = b"".join(path.read_bytes() for path in Path().glob("tailgate.db*"))
    assert stored and texts and all(texts)
    assert [text for text in texts if text.encode() in stored] == []


def test_vllm_bench(desk):
    rows, own = imported(desk, TOOLS / "vllm_bench.json.gz"), saved("vllm_bench.json")
    assert len(rows) == own["completed"] + own["failed"] == 24
    assert sum(succeeded(rows, "input_tokens")) == own["total_input_tokens"]
    assert sum(succeeded(rows, "output_tokens")) == own["total_output_tokens"]
    for ours, theirs in {"ttft_ms": "ttft", "tpot_ms": "tpot", "total_ms": "e2el"}.items():
        values = succeeded(rows, ours)
        assert len(values) == own["completed"]
        expected = [own[f"p{rank}_{theirs}_ms"] for rank in (50, 90, 99)]
        assert np.percentile(values, [50, 90, 99]) == pytest.approx(expected, abs=1e-3)
    assert {row["queue_ms"] for row in rows} == {None}  # its queue_times are the client's
    assert_not_stored(max(own["generated_texts"], key=len))


def test_guidellm(desk):
    rows, own = imported(desk, TOOLS / "guidellm.json.gz"), saved("guidellm.json")["benchmarks"]
    for name, run in zip(["1-concurrent-2", "2-concurrent-6"], own, strict=True):
        ours, metrics = [row for row in rows if row["run"] == name], run["metrics"]
        totals = metrics["request_totals"]
        assert len(ours) == totals["total"]
        assert [row["status"] for row in ours].count(400) == totals["errored"]
        for field, metric, ms in [
            ("total_ms", "request_latency", 1000),
            ("ttft_ms", "time_to_first_token_ms", 1),
            ("output_tokens", "output_token_count", 1),
        ]:
            values = succeeded(ours, field)
            assert len(values) == totals["successful"]
            theirs = metrics[metric]["successful"]["percentiles"]
            found = np.percentile(values, [25, 50, 99], method="inverted_cdf")
            assert found == pytest.approx([theirs[p] * ms for p in ("p25", "p50", "p99")], abs=0.01)
    assert_not_stored("Together box she full child", "the the that of is to")


def test_aiperf(desk):
    rows, own = imported(desk, TOOLS / "aiperf.jsonl.gz"), saved("aiperf_summary.json")
    assert len(rows) == own["request_count"]["avg"] + own["error_request_count"]["avg"]
    for field, metric in {
        "total_ms": "request_latency",
        "ttft_ms": "time_to_first_token",
        "input_tokens": "input_sequence_length",
        "output_tokens": "output_sequence_length",
    }.items():
        values = succeeded(rows, field)
        assert len(values) == own["request_count"]["avg"]
        expected = [own[metric][rank] for rank in ("p50", "p90", "p99")]
        assert np.percentile(values, [50, 90, 99]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "name", ["litellm_payloads", "litellm_spend", "litellm_spans", "openai_spans"]
)
def test_a_proxys_logs_agree_with_what_its_client_saw(desk, name):
    rows, seen = imported(desk, TOOLS / f"{name}.jsonl.gz"), saved("litellm_client.json")
    assert [row["outcome"] == "ok" for row in rows] == [call["ok"] for call in seen]
    assert {row["status"] for row in rows if row["outcome"] != "ok"} == {400}
    # The first call also paid for the client's and the proxy's imports.
    for row, call in zip(rows[1:], seen[1:], strict=True):
        assert row["output_tokens"] == call["output_tokens"] or not call["ok"]
        assert row["total_ms"] == pytest.approx(call["total_s"] * 1000, abs=80)
        if call["ttft_s"] is None:
            assert row["ttft_ms"] is row["tpot_ms"] is None
        elif "spans" not in name:
            assert row["ttft_ms"] == pytest.approx(call["ttft_s"] * 1000, abs=40)
            assert 20 < row["tpot_ms"] < 30  # the engine's pace
    assert_not_stored("SECRET")


def test_litellms_response_time_is_refused_as_the_total(desk):
    payloads = (TOOLS / "litellm_payloads.jsonl.gz").read_bytes() * 2
    said = desk.refusal(payloads, "--map", "total_ms=response_time:s")
    assert "'response_time' is far less" in said and "the time to the first token" in said


def test_vllms_spans_agree_with_its_benchmark(desk):
    rows, own = imported(desk, TOOLS / "vllm_spans.jsonl.gz"), saved("vllm_bench.json")
    of_the_benchmark = rows[: own["completed"]]
    assert sum(row["output_tokens"] for row in of_the_benchmark) == own["total_output_tokens"]
    median = np.median([row["tpot_ms"] for row in of_the_benchmark])
    assert median == pytest.approx(own["median_tpot_ms"], rel=0.05)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("aiperf_summary.csv", "profile_export.jsonl"),
        ("aiperf_summary.json", "profile_export.jsonl"),
        ("guidellm.csv", "benchmarks.json"),
    ],
)
def test_a_summary_says_where_the_requests_are(desk, name, advice):
    said = desk.refusal((TOOLS / f"{name}.gz").read_bytes())
    assert "lists no single requests" in said and advice in said


def test_compare_takes_a_tools_files(desk):
    def run(slower):
        paces = np.random.default_rng(slower).normal(0.02, 0.001, 60) * slower
        arrays = {"ttfts": [0.1] * 60, "itls": [[pace] * 19 for pace in paces]}
        arrays |= {"input_lens": [50] * 60, "output_lens": [20] * 60, "errors": [""] * 60}
        return desk.write(json.dumps(arrays), f"{slower}.json")

    ran = tailgate("compare", run(1), run(2), "--json")
    assert (ran.code, ran.json["verdict"]) == (1, "worse")


@pytest.mark.parametrize(
    "name",
    [
        "llmperf_lepton_70b.json",
        "llmperf_together_13b.json",
        "genai_bench_glm46.json",
        "lmbench_70b.csv",
    ],
)
def test_other_peoples_files(desk, name):
    index = csv.DictReader(shared_file("tool-logs/index.csv").read_text().splitlines())
    truth = next(row for row in index if row["file"] == name)
    rows = imported(desk, shared_file(f"tool-logs/{name}"))
    totals = succeeded(rows, "total_ms")
    assert (len(rows), len(rows) - len(totals)) == (int(truth["requests"]), int(truth["failed"]))
    assert np.median(totals) == pytest.approx(float(truth["total_p50_ms"]), abs=0.1)
    said = tailgate("report").words
    assert "Measure the time to the first token" not in said
    headline = {"system": "The system is at fault", "workload": "It is the workload", "": ""}
    assert said.startswith(headline[truth["verdict"]])
