"""A small store with known slow requests, and commands run on it in this process."""

import contextlib
import io
import json
import sys
from datetime import UTC, datetime, timedelta
from random import Random
from unittest.mock import patch

import pytest

from tailgate.cli.main import main
from tailgate.record import Incident
from tailgate.store.records import RecordStore
from tests.support.process import Finished
from tests.support.records import record

START = datetime(2026, 3, 2, 10, 30, tzinfo=UTC)
MARKUP = "<script>alert(1)</script>[red]\x1b[2J"


def streamed(at_s, *, output_tokens=100, tpot_ms=10.0, queue_ms=1.0, **fields):
    """A record whose stages add up."""
    decode_ms = tpot_ms * (output_tokens - 1)
    times = {"upload_ms": 0.5, "gateway_ms": 0.5, "wait_ms": 0.0, "retry_ms": 0.0}
    times |= {"connect_ms": 0.0, "upstream_ttft_ms": 48 + queue_ms, "ttft_ms": 49 + queue_ms}
    times |= {"queue_ms": queue_ms, "prefill_ms": 40.0, "decode_ms": decode_ms, "finish_ms": 0.0}
    times |= {"tpot_ms": tpot_ms, "median_gap_ms": tpot_ms, "max_gap_ms": 1.5 * tpot_ms}
    times |= {"total_ms": 49 + queue_ms + decode_ms}
    usual = {"stream": True, "status": 200, "attempts": 1, "inflight": 1, "app": "chat"}
    usual |= {"input_tokens": 500, "output_tokens": output_tokens}
    usual |= {"chunks": output_tokens, "reads": output_tokens}
    return record(started_at=START + timedelta(seconds=at_s), **times | usual | fields)


def twenty_minutes():
    """`r0` to `r599`, 2 s apart from 10:30 UTC. Every tenth is on `slow`, at a quarter the pace."""
    random = Random(0)
    return [
        streamed(
            2 * number,
            request_id=f"r{number}",
            replica="slow" if number % 10 == 0 else f"good-{number % 3}",
            output_tokens=random.randint(80, 120),
            tpot_ms=random.uniform(9.5, 10.5) * (4 if number % 10 == 0 else 1),
        )
        for number in range(600)
    ]


def incident(incident_id="i1", **fields):
    """The slow replica of `twenty_minutes`, as `watch` would have stored it."""
    began = START + timedelta(minutes=10)
    usual = {"cause": "slow_replica", "model": "m", "replica": "slow", "began": began}
    usual |= {"opened_at": began, "summary": "replica slow is 4 times slower", "fix": "Exclude it."}
    usual |= {"evidence": ["A token takes 40 ms there."], "requests": 30, "lost_s": 90.0}
    usual |= {"gain": {"p99": {"now_ms": 9700.0, "without_ms": 4020.0}}}
    return Incident(incident_id=incident_id, **usual | fields)


def stored(path, *items):
    RecordStore(str(path)).add(items)
    return path


def tailgate(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["tailgate", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return Finished(ended.value.code, out.getvalue(), err.getvalue())


def tailgate_json(*arguments):
    done = tailgate(*arguments, "--json")
    assert done.code == 0, done.err
    return json.loads(done.out, parse_constant=pytest.fail)
