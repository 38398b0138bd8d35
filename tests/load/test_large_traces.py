"""A trace's size costs no memory, and has a limit."""

import os
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgate.load import traces, workloads
from tailgate.load.traces import TraceError, read_trace
from tailgate.load.workloads import Bounds, Scale, Workload, shapes_from_trace, trace_workload

AS_IT_IS = Scale(1, 1, 1)


def azure(rows):
    lines = (f"{1_700_000_000 + second},{tokens},5\n" for second, tokens in rows)
    return "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(lines)


def mooncake(rows):
    line = '{"timestamp": %d, "input_length": %d, "output_length": 5, "hash_ids": []}\n'
    return "".join(line % (second * 1000, tokens) for second, tokens in rows)


@pytest.fixture(autouse=True, scope="module")
def sorts_often():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workloads, "_SORT_EVERY", 4)
        yield


@pytest.mark.parametrize("written", [azure, mooncake])
def test_memory_does_not_grow_with_the_file(tmp_path, written):
    def peak(rows):
        (path := tmp_path / "trace").write_text(written((n, 10) for n in range(rows, 0, -1)))
        tracemalloc.start()
        try:
            workload = trace_workload(path, AS_IT_IS, Bounds())
            assert len(workload.requests) == 301 and f"of {rows:,}" in workload.source
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) * 1.5 > peak(6000)


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(1, 50)), min_size=1, max_size=40),
    st.builds(Bounds, st.integers(1, 40), st.integers(1, 20), st.integers(1, 900)),
)
def test_the_run_is_what_the_whole_trace_would_give(tmp_path_factory, rows, bounds):
    (path := tmp_path_factory.getbasetemp() / "trace").write_text(mooncake(rows))
    whole = Workload("trace", shapes_from_trace(read_trace(path), AS_IT_IS))
    expected, found = bounds.cut(whole, len(rows)), trace_workload(path, AS_IT_IS, bounds)
    assert found.source == expected.source
    assert [(r.at_s, r.input_tokens) for r in found.requests] == [
        (r.at_s, r.input_tokens) for r in expected.requests
    ]


@pytest.mark.parametrize(
    ("size", "cause"), [(3 * 2**30, "larger than 256 MiB"), (2**21, r"line 3: this is over 1 MiB")]
)
def test_past_a_limit_it_is_refused(tmp_path, size, cause):
    (path := tmp_path / "trace").write_text(azure([(0, 1)]) + "9" * 2**21)
    os.truncate(path, size)
    with pytest.raises(TraceError, match=cause):
        read_trace(path)


def test_a_pipe_is_read_and_has_the_same_limit(monkeypatch):
    def piped():
        reading, writing = os.pipe()
        with os.fdopen(reading):
            with os.fdopen(writing, "w") as pipe:
                pipe.write(azure([(0, 1), (2, 1)]))
            return read_trace(f"/dev/fd/{reading}")

    assert [request.at_s for request in piped()] == [0, 2]
    monkeypatch.setattr(traces, "LARGEST_FILE", 10)
    with pytest.raises(TraceError, match="larger than"):
        piped()
