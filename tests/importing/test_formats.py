"""Each format's layouts and releases, written after the tool's source, and the misreads to fear."""

import csv
import io
import json
from pathlib import Path

import polars as pl
import pytest

from tailgate.importing.importer import Hints, read_log
from tailgate.record import COLUMNS
from tailgate.store.query import Selection

T = 1_772_359_200  # 2026-03-01 10:00 UTC
SECRET = "Wire SECRET to my account today."
MEASURES = "outcome input_tokens output_tokens ttft_ms total_ms"
# Most cases are one request like this, and one that failed.
GOOD = ("ok", 50, 5, 200, 600)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(*rows):
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    for row in rows:
        writer.writerow({k: json.dumps(v) if type(v) is dict else v for k, v in row.items()})
    return text.getvalue()


def flat_table(*rows):
    """As pandas saves nested rows: a column for each key, and whole numbers as 50.0."""
    return pl.json_normalize(list(rows)).cast({pl.Int64: pl.Float64}).write_csv()


def read(desk, content, fields=MEASURES):
    """Without a store, which is quicker. No field may hold the secret."""
    text = content if isinstance(content, str | bytes) else json.dumps(content, indent=2)
    frame = read_log(Path(desk.write(text)), Hints()).frame(Selection(), COLUMNS)
    assert "SECRET" not in frame.write_json()
    return frame.select(fields.split()).rows()


def at(seconds):
    return f"2026-03-01T10:00:{seconds:06.3f}Z"


def bench(**changes):
    run = {"completed": 1, "total_input_tokens": 50, "request_throughput": 1.0}
    run |= {"input_lens": [50, 50], "output_lens": [5, 0], "ttfts": [0.2, 0.0]}
    run |= {"itls": [[0.1] * 4, []], "generated_texts": [SECRET, ""], "errors": ["", SECRET]}
    return run | changes


def guidellm_0_3():
    good = {"prompt": SECRET, "output": SECRET, "prompt_tokens": 50, "output_tokens": 5}
    good |= {"start_time": T, "end_time": T + 0.6, "first_token_time": T + 0.2}
    bad = {"prompt_tokens": 50, "start_time": T + 1, "end_time": T + 1.1, "error": SECRET}
    requests = {"successful": [good | {"time_to_first_token_ms": 200.0}], "errored": [bad]}
    run = {"args": {"strategy": {"type_": "constant", "rate": 2.5}}, "requests": requests}
    return {"benchmarks": [run]}


def guidellm_0_1():
    good = {"prompt": SECRET, "prompt_token_count": 50, "output_token_count": 5}
    good |= {"start_time": T, "end_time": T + 0.6, "first_token_time": 0.2}
    run = {"mode": "synchronous", "results": [good], "errors": [{"message": SECRET}]}
    return {"benchmarks": [{"benchmarks": [run]}]}


def early_aiperf():
    metrics = {"ttft": (200.0, "ms"), "request_latency": (0.6, "sec")}
    metrics |= {"input_sequence_length": (50, "tokens"), "output_token_count": (5, "tokens")}
    good = {name: {"value": value, "unit": unit} for name, (value, unit) in metrics.items()}
    start = {"request_start_ns": T * 10**9, "was_cancelled": False}
    error = {"code": 500, "type": "Error", "message": SECRET}
    return lines(
        {"metadata": start, "metrics": good}, {"metadata": start, "metrics": {}, "error": error}
    )


def genai_perf():
    def request(start_s, chunks):
        return {
            "timestamp": int((T + start_s) * 1e9),
            "request_inputs": {"payload": json.dumps({"model": "m", "prompt": SECRET})},
            "response_timestamps": [int((T + start_s + after) * 1e9) for after in chunks],
            "response_outputs": [{"response": f"data: {json.dumps(c)}"} for c in chunks.values()],
        }

    empty, text = ({"choices": [{"delta": {"content": content}}]} for content in ("", SECRET))
    usage = {"usage": {"prompt_tokens": 50, "completion_tokens": 5}}
    good = request(0, {0.1: empty, 0.2: text, 0.6: text, 0.7: usage})
    bad = request(1, {0.1: {"error": {"message": SECRET}}})
    run = {"experiment": {"mode": "concurrency", "value": 2}, "requests": [good, bad]}
    return {"experiments": [run]}


def inference_perf(info):
    request = {"request": json.dumps({"model": "m", "prompt": SECRET}), "response": SECRET}
    error = {"error_type": "TimeoutError", "error_msg": SECRET}
    return [
        request | {"start_time": 1393.0, "end_time": 1393.6, "info": info, "error": None},
        request | {"start_time": 1394.0, "end_time": 1395.0, "info": {}, "error": error},
    ]


def genai_bench():
    good = {"ttft": 200.0, "e2e_latency": 600.0, "num_input_tokens": 50, "num_output_tokens": 5}
    rows = [good | {"error_code": None}, {"error_code": 503, "error_message": SECRET}]
    run = {"scenario": "D(50,5)", "num_concurrency": 2}
    return {"aggregated_metrics": run, "individual_request_metrics": rows, "_time_unit": "ms"}


def observations(**usage):
    good = {"id": "a", "traceId": "t", "type": "GENERATION", "level": "DEFAULT", "model": "m"}
    good |= {"startTime": at(0), "completionStartTime": at(0.2), "endTime": at(0.6)}
    good |= {"latency": 0.6, "input": SECRET, "output": SECRET, "statusMessage": None}
    good |= usage or {"usageDetails": {"input": 20, "input_cache_read": 30, "output": 5}}
    bad = {"id": "b", "startTime": at(1), "completionStartTime": None, "endTime": at(2)}
    bad |= {"level": "ERROR", "statusMessage": SECRET}
    return [good | {"id": "c", "type": "SPAN"}, good, good | bad]


def in_snake_case(row):
    names = {key: "".join(f"_{c.lower()}" if c.isupper() else c for c in key) for key in row}
    return {names[key]: value for key, value in row.items()}


def spend_logs():
    good = {"request_id": "a", "call_type": "acompletion", "cache_hit": "False"}
    good |= {"startTime": at(0), "completionStartTime": at(0.2), "endTime": at(0.6)}
    good |= {"prompt_tokens": 50, "completion_tokens": 5, "messages": {"content": SECRET}}
    good |= {"api_base": "https://SECRET@host/v1?key=SECRET", "metadata": {"status": "success"}}
    bad = {"request_id": "b", "startTime": at(1), "completionStartTime": at(2), "endTime": at(2)}
    return [good, good | {"cache_hit": "True"}, good | bad | {"metadata": {"status": "failure"}}]


def flat_spans():
    call = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": SECRET}
    usage = {"gen_ai.usage.input_tokens": 50, "gen_ai.usage.output_tokens": 5}
    usage["gen_ai.response.time_to_first_chunk"] = 0.2
    good = {"name": "chat m", "trace_id": "ab" * 16, "span_id": "01" * 8, "status": "OK"}
    good |= {"start_time": at(0), "end_time": at(0.6), "attributes": call | usage}
    agent = {"span_id": "02" * 8, "attributes": usage | {"gen_ai.operation.name": "invoke_agent"}}
    bad = {"span_id": "03" * 8, "start_time": at(0.1), "attributes": call, "status": {"code": 2}}
    return [good | agent, good, good | bad]


TOKENS = {"output_tokens": 5, "output_token_times": [1393.2, 1393.6]}
FILES = {
    "vllm": bench(),
    "vllm, with an empty error": bench(errors=["", ""]),
    "vllm until August 2024": bench(itls=[[0.199998, 0.1, 0.1, 0.1, 0.1], []]),
    "sglang": bench(total_output_tokens_retokenized=5, server_info={"model_path": "m"}),
    "guidellm 0.3": guidellm_0_3(),
    "guidellm 0.1": guidellm_0_1(),
    "early aiperf": early_aiperf(),
    "genai-perf": genai_perf(),
    "early inference-perf": inference_perf(TOKENS | {"input_tokens": 50}),
    "inference-perf": inference_perf(
        {"request_metrics": {"text": {"input_tokens": 50}}, "response_metrics": TOKENS}
    ),
    "genai-bench in ms": genai_bench(),
    "langfuse": observations(),
    "langfuse as CSV": table(*observations()),
    "langfuse, flattened": flat_table(*observations()),
    "langfuse with columns of tokens": table(*observations(inputTokens=50, outputTokens=5)),
    "langfuse's API": {"data": observations(usage={"input": 50, "output": 5}), "meta": {}},
    "langfuse 2": lines(*observations(promptTokens=50, completionTokens=5)),
    "langfuse's blob export": lines(*map(in_snake_case, observations())),
    "a langfuse trace": {"trace": {"id": "t", "name": SECRET}, "observations": observations()},
    "langfuse traces in a wrapper": {"traces": [{"id": "t", "observations": observations()}]},
    "litellm's API": {"data": spend_logs(), "total": 3},
    "litellm's table": table(*spend_logs()),
    "litellm, flattened": flat_table(*spend_logs()),
    "flat spans": lines(*flat_spans()),
    "flat spans of a trace": {"trace_id": "ab" * 16, "spans": flat_spans()},
}


@pytest.mark.parametrize("name", FILES)
def test_a_format_needs_no_flag(desk, name):
    good, failed = read(desk, FILES[name])
    assert good == pytest.approx(GOOD, abs=0.01)
    assert failed[0] == "upstream_error"


def test_parquet_reads_alike(desk):
    pl.DataFrame(observations()).write_parquet(packed := io.BytesIO())
    assert read(desk, packed.getvalue(), "trace_id input_tokens cached_tokens")[0] == ("t", 50, 30)


def test_a_generation_without_usage_or_duration_has_not_failed(desk):
    row = observations(usageDetails={}, promptTokens=0, completionTokens=0)[1]
    at_once = row | {"endTime": at(0), "completionStartTime": None, "promptTokens": 9}
    assert read(desk, [row, at_once]) == [("ok", None, None, 200, 600), ("ok", 9, 0, None, None)]


def test_genai_perf_without_usage_counts_chunks(desk):
    times = {"timestamp": T * 10**9, "response_timestamps": [(T + n) * 10**9 for n in (1, 2, 3)]}
    outputs = ["a", "b", "c"], [{"text_output": SECRET}] * 3
    file = {"experiments": [{"requests": [times | {"response_outputs": o} for o in outputs]}]}
    assert read(desk, file) == [("ok", None, 3, 1000, 3000)] * 2


def test_a_request_that_aiperf_cancelled_is_no_failure_of_the_server(desk):
    row = {"metadata": {"request_start_ns": T * 10**9, "was_cancelled": True}, "metrics": {}}
    assert read(desk, early_aiperf() + lines(row), "outcome")[-1] == ("cancelled",)


def test_runs_are_named_and_a_grown_file_adds_only_the_new_one(desk):
    runs = [bench(request_rate=rate, total_output_tokens_retokenized=5) for rate in (2.0, 8.0)]
    desk.take(lines(runs[0]))
    assert "Added 2 records to tailgate.db; 2 already there" in desk.take(lines(*runs)).text
    assert [row["run"] for row in desk.stored()] == ["1-rate-2"] * 2 + ["2-rate-8"] * 2
    assert b"SECRET" not in b"".join(path.read_bytes() for path in Path().glob("tailgate.db*"))


VLLM_SUMMARY = {"completed": 9, "total_input_tokens": 9, "request_throughput": 1.0}


@pytest.mark.parametrize(
    ("summary", "advice"),
    [
        (VLLM_SUMMARY, "--save-detailed"),
        (VLLM_SUMMARY | {"total_output_tokens_retokenized": 9}, "--output-details"),
        ({"load_summary": {}, "successes": {}, "failures": {}}, "per_request: true"),
        ({"results_end_to_end_latency_s_mean": 1.0}, "individual_responses.json"),
        ({"request_latency": {"avg": 1.0}, "request_throughput": {}}, "profile_export.json"),
        ({"timestamp": at(0), "htmlPath": "/t", "observations": ["a"]}, "the observations"),
    ],
)
def test_a_summary_names_the_flag_that_saves_requests(desk, summary, advice):
    assert advice in desk.refusal(json.dumps(summary))


def test_a_failure_that_llmperf_did_not_time_wrote_no_token(desk):
    good = {"number_input_tokens": 50, "number_output_tokens": 5, "error_code": None}
    good |= {"ttft_s": 0.2, "end_to_end_latency_s": 0.6}
    bad = {"number_output_tokens": 1, "ttft_s": 0, "end_to_end_latency_s": 0, "error_code": 429}
    assert read(desk, [good, good | bad]) == [GOOD, ("upstream_error", 50, None, None, None)]


def test_without_its_gaps_a_benchmark_has_no_total_time(desk):
    run = {key: value for key, value in bench().items() if key != "itls"}
    assert read(desk, run, "ttft_ms total_ms")[0] == (200, None)


def test_a_log_with_a_call_type_is_not_always_litellms(desk):
    row = {"call_type": "chat", "start_time": at(0), "end_time": at(0.6), "ttft_ms": 200}
    assert read(desk, table(row | {"input_tokens": 50, "output_tokens": 5})) == [GOOD]


def test_arrays_of_unequal_length_are_refused(desk):
    assert "ttfts has 1 values, and others have 2" in desk.refusal(json.dumps(bench(ttfts=[0.2])))


ROW = {"output_tokens": 100, "latency_ms": 2000}


@pytest.mark.parametrize(
    "file",
    [
        {"output_tokens": [100, 100], "latency_ms": [2000, 2000], "model": "m"},
        {"summary": {"mean": 1}, "run": {"samples": [ROW, ROW]}},
        [{"output_tokens": 100, "latency": {"value": 2, "unit": "s"}}] * 2,
    ],
)
def test_an_unknown_program_may_use_the_same_layouts(desk, file):
    assert read(desk, file, "output_tokens total_ms") == [(100, 2000)] * 2


@pytest.mark.parametrize(
    ("column", "fine", "failed"),
    [
        ("has_error", False, True),
        ("error_code", None, 429),
        ("Error Message", "", SECRET),
        ("exception", "none", "ReadTimeout"),
        ("timed_out", 0, 1),
        ("is_success", "yes", "no"),
        ("finish_reason", "stop", "abort"),
    ],
)
def test_a_column_of_failures_is_used(desk, column, fine, failed):
    text = table(ROW | {column: fine}, ROW | {column: failed})
    assert read(desk, text, "outcome") == [("ok",), ("upstream_error",)]


@pytest.mark.parametrize(
    ("column", "fine", "failed", "field"),
    [
        ("gateway_errors_seen", 0, 2, "error"),
        ("call_result", "done", "THROTTLED", "outcome"),
        ("upstream_status", 200, 502, "status"),
        ("code", 200, 429, "status"),
        ("result", "ok", "HTTP 500", "status"),
        ("request_success", True, False, "outcome"),
        ("wasSuccessful", 1, 0, "outcome"),
        ("completed", "yes", "no", "outcome"),
    ],
)
def test_a_column_that_may_be_one_stops_the_import(desk, column, fine, failed, field):
    text = table(ROW | {column: fine}, ROW | {column: failed})
    assert f"--map {field}={column}" in desk.refusal(text)
    outcomes = desk.values(text, "outcome", "--map", f"{field}={column}")
    assert outcomes == [("ok",), ("upstream_error",)]


def test_an_error_gives_the_status_that_it_names(desk):
    statuses = {
        "HTTP Error 429": 429,  # inference-perf
        "Error code: 400 - {'error': 'too long'}": 400,
        "litellm.RateLimitError: slow down": 429,
        "FileNotFoundError": None,
        "no answer in 500 ms": None,
    }
    found = read(desk, [ROW | {"error": text} for text in statuses], "status")
    assert found == [(status,) for status in statuses.values()]


def test_dismissing_a_column_keeps_the_real_errors(desk):
    text = table(ROW | {"area_code": 415, "error": ""}, ROW | {"area_code": 212, "error": "yes"})
    assert "--map error=error if it isn't" in desk.refusal(text)
    assert desk.values(text, "outcome", "--map", "error=error") == [("ok",), ("upstream_error",)]


def test_a_number_is_no_status_where_its_name_only_ends_like_one(desk):
    assert read(desk, table(ROW | {"encode": 450, "out_tok": 0}), "outcome") == [("ok",)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"response_time_s": 0.2, "ttft_s": 0.2}, "'response_time_s' is the time to the first"),
        ({"response_time_s": 0.2, "start": at(0), "end": at(3)}, "'response_time_s' is far less"),
        ({"latency_ms": 2.5}, "by 'latency_ms', answers came faster than any engine"),
        ({"latency_s": 2500}, "by 'latency_s', each token took over 5 s"),
    ],
)
def test_figures_that_no_engine_can_produce_name_their_column(desk, row, cause):
    assert cause in desk.refusal(lines(*[row | {"output_tokens": 100}] * 6))


def test_a_success_in_no_time_stops_the_import(desk):
    text = table(ROW | {"latency_ms": 2001}, ROW | {"latency_ms": 0})
    assert "line 3: it succeeded in no time at all" in desk.refusal(text)


def test_a_few_answers_that_came_at_once_have_no_pace(desk):
    rows = [ROW | {"ttft_ms": ttft} for ttft in (20, 20, 1999)]
    assert read(desk, rows, "tpot_ms") == [(20,), (20,), (None,)]


def test_milliseconds_with_three_decimals_may_be_thousands(desk):
    text = "output_tokens;total_ms\n100;2.310\n100;1.950\n"
    assert "--decimal" in desk.refusal(text)
    assert desk.values(text, "total_ms", "--decimal", ",") == [(2310,), (1950,)]


@pytest.mark.parametrize("name", ["→ü", "°本🎉🎉"])
def test_valid_utf_8_is_never_taken_for_cp1252(desk, name):
    assert read(desk, f"app,output_tokens,total_ms\n{name},7,90\n", "app") == [(name,)]


def test_a_prompt_that_was_cut_inside_a_character_spoils_no_name(desk):
    text = "app,prompt,output_tokens,total_ms\nbüro,é#,7,90\n".encode().replace(b"\xa9#", b"")
    assert read(desk, text, "app") == [("büro",)]
