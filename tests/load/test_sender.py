import asyncio
import errno
import itertools
import json
import socket
import ssl
import time

import pytest

from tailgate.load import sender
from tailgate.load.results import Result
from tailgate.load.sender import Limits, LoadRun
from tailgate.load.target import LoadError, Target
from tailgate.load.workloads import Arrival
from tests.support.tls import Authority
from tests.support.upstream import SSE

USAGE = {
    "prompt_tokens": 90,
    "completion_tokens": 4,
    "prompt_tokens_details": {"cached_tokens": 64},
}
EVENTS = {
    "role": {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
    "thought": {"choices": [{"delta": {"reasoning": "hm"}}]},
    "token": {"choices": [{"delta": {"content": "a"}}]},
    "finish": {"choices": [{"delta": {}, "finish_reason": "length"}]},
    "usage": {"choices": [], "usage": USAGE},
    "error": {"error": {"message": "died", "code": 500}},
}
WHOLE = "role token finish usage done"


class Scripted:
    """Answers each request by the script in its body."""

    def __init__(self):
        self.release = asyncio.Event()

    async def answer(self, call):
        steps = call.body.decode().split()
        if steps[0].isdigit():
            if "later" in steps:
                await self.release.wait()
            return await call.reply({}, int(steps[0]), [("location", "/again")])
        await call.start(headers=[*SSE, ("x-tailgate-replica", "r1"), ("x-request-id", "id1")])
        for step in steps:
            if step == "wait":
                await self.release.wait()
            elif step == "pause":
                await call.pause(0.03)
            elif step == "hang":
                return await call.hang()
            elif step == "cut":
                return None
            else:
                data = "[DONE]" if step == "done" else json.dumps(EVENTS[step])
                await call.send(f"data: {data}\n\n".encode())
        return await call.end()


@pytest.fixture
async def target(harness):
    script = Scripted()
    upstream = await harness.upstream(script.answer)
    upstream.release = script.release
    return upstream


def load_run(url, api_key=None, on_result=None, **limits):
    limits = Limits(**{"requests": 1000, "duration_s": 60, "request_timeout_s": 30, **limits})
    return LoadRun(Target(url=url, key=api_key), run="run-1", limits=limits, on_result=on_result)


def arrivals(*scripts, gap_s=0):
    return [Arrival(i * gap_s, script.encode()) for i, script in enumerate(scripts)]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


async def test_a_whole_stream(target):
    announced = []
    run = load_run(target.url, api_key="key\n", on_result=announced.append)
    (result,) = await run.send([Arrival(0, WHOLE.encode(), {"x-session-id": "s1"})])
    assert announced == [result]
    assert (result.error, result.status) == (None, 200)
    assert (result.replica, result.request_id) == ("r1", "id1")
    assert (result.input_tokens, result.cached_tokens, result.output_tokens) == (90, 64, 4)
    assert 0 <= result.late_ms <= result.ttft_ms <= result.total_ms
    assert run.stopped_by is None
    sent = {
        "x-tailgate-source": "load",
        "x-tailgate-run": "run-1",
        "x-session-id": "s1",
        "authorization": "Bearer key",
        "content-type": "application/json",
    }
    assert {name: target.calls[0].headers[name] for name in sent} == sent


async def test_the_first_token_is_not_the_role_chunk_but_may_be_reasoning(target):
    scripts = arrivals("role finish done", "role thought finish done", "role pause token done")
    empty, reasoning, delayed = await load_run(target.url).send(scripts)
    assert (empty.ttft_ms, empty.output_tokens) == (None, None)
    assert reasoning.ttft_ms is not None
    assert delayed.ttft_ms > 25


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("token finish", None),
        ("token", "truncated"),
        ("token cut", "truncated"),
        ("token error done", "stream_error"),
        ("token error pause cut", "stream_error"),
        ("200", "not_a_stream"),
        ("307", "status"),
        ("503", "status"),
    ],
)
async def test_how_a_request_can_end(target, script, error):
    (result,) = await load_run(target.url).send(arrivals(script))
    assert result.error == error
    assert len(target.calls) == 1


async def test_a_request_that_takes_too_long(target):
    (result,) = await load_run(target.url, request_timeout_s=0.05).send(arrivals("token wait"))
    assert result.error == "timeout"
    assert result.total_ms > 45


async def test_no_arrival_waits_for_an_answer_or_a_connection(target):
    sending = asyncio.create_task(load_run(target.url).send(arrivals(*[f"wait {WHOLE}"] * 150)))
    await until(lambda: len(target.calls) == 150)
    target.release.set()
    assert [(r.index, r.error) for r in await sending] == [(i, None) for i in range(150)]


async def test_no_request_leaves_early(target):
    results = await load_run(target.url).send(arrivals(*[WHOLE] * 5, gap_s=0.01))
    assert min(result.late_ms for result in results) > -0.001


@pytest.fixture
def slow_second_arrival(monkeypatch):
    def build():
        yield Arrival(0, WHOLE.encode())
        time.sleep(0.05)
        yield Arrival(0, WHOLE.encode())

    monkeypatch.setattr(sender, "BUILT_AHEAD", 1)
    return build()


async def test_a_late_sender_owns_up_and_counts_its_delay(target, slow_second_arrival):
    run = load_run(target.url)
    *_, last = await run.send(slow_second_arrival)
    assert last.ttft_ms >= last.late_ms >= 50
    assert "fell behind" in run.fell_behind()


async def test_a_late_sender_still_stops_on_time(target, slow_second_arrival, monkeypatch):
    monkeypatch.setattr(sender, "OVERRUN_S", 0)
    run = load_run(target.url, duration_s=0.04)
    assert len(await run.send(slow_second_arrival)) < 2
    assert run.stopped_by == "duration"


def test_one_late_request_in_a_hundred_is_no_warning():
    run = load_run("http://127.0.0.1")
    assert run.fell_behind() is None
    run.results += [Result(0, 0, None, late_ms) for late_ms in [80] + [1] * 99]
    assert run.fell_behind() is None


async def test_arrivals_above_the_in_flight_limit_are_dropped_visibly(target):
    run = load_run(target.url, in_flight=2, on_result=lambda _: target.release.set())
    results = await run.send(arrivals(*[f"wait {WHOLE}"] * 3))
    assert [result.error for result in results] == [None, None, "not_sent"]
    assert "1 of 3 requests were not sent" in run.fell_behind()


async def test_running_out_of_files_is_not_blamed_on_the_target(target, monkeypatch):
    async def no_files(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", no_files)
    (result,) = await load_run(target.url).send(arrivals(WHOLE))
    assert result.error == "not_sent"


async def test_endless_arrivals_are_bounded_by_count_and_by_time(target):
    counted = load_run(target.url, requests=3)
    await counted.send(itertools.repeat(Arrival(0, WHOLE.encode())))
    assert (len(counted.results), counted.stopped_by) == (3, "requests")

    timed = load_run(target.url, duration_s=60)
    await timed.send(Arrival(61 * i, WHOLE.encode()) for i in itertools.count())
    assert (len(timed.results), timed.stopped_by) == (1, "duration")


async def test_a_cancelled_run_keeps_its_results_and_hangs_up(target):
    run = load_run(target.url)
    plan = [*arrivals(WHOLE, "token hang"), Arrival(50, b"never")]
    sending = asyncio.create_task(run.send(plan))
    await until(lambda: len(run.results) == 2 and not run.results[0].error)
    await until(lambda: run.results[1].ttft_ms)
    sending.cancel()
    with pytest.raises(asyncio.CancelledError):
        await sending
    assert [result.error for result in run.results] == [None, "cancelled"]
    assert run.results[1].total_ms >= run.results[1].ttft_ms
    await until(lambda: not target.open)


async def test_a_refused_key_stops_the_run_and_is_not_repeated(target):
    run = load_run(target.url + "?key=s3cret", api_key="s3cret")
    with pytest.raises(LoadError, match=r"answered 401\. Check the API key") as raised:
        await run.send(arrivals("401", WHOLE, gap_s=50))
    assert [result.status for result in run.results] == [401]
    assert "s3cret" not in str(raised.value)


async def test_a_refusal_after_a_success_is_only_a_result(target):
    run = load_run(target.url, on_result=lambda _: target.release.set())
    results = await run.send(arrivals(WHOLE, "404 later"))
    assert [result.status for result in results] == [200, 404]


async def test_an_unreachable_target_stops_the_run():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = load_run(f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(LoadError, match="cannot be reached"):
            await run.send(arrivals(WHOLE, WHOLE, gap_s=50))
    assert [result.error for result in run.results] == ["connect"]


async def test_a_connection_that_is_never_made_stops_the_run(target, monkeypatch):
    async def hang(*_, **__):
        await asyncio.Event().wait()

    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", hang)
    monkeypatch.setattr(sender, "CONNECT_TIMEOUT_S", 0.05)
    with pytest.raises(LoadError, match="cannot be reached"):
        await load_run(target.url).send(arrivals(WHOLE))


async def test_only_a_trusted_certificate_gets_the_key(harness, monkeypatch):
    authority = Authority(harness.folder)
    upstream = await harness.upstream(Scripted().answer, tls=authority.server())
    with pytest.raises(LoadError, match="cannot be reached"):
        await load_run(upstream.url, api_key="key").send(arrivals(WHOLE))
    assert not upstream.calls

    trusting = ssl.create_default_context(cafile=authority.ca)
    monkeypatch.setattr("tailgate.load.target._system_tls", lambda: trusting)
    (result,) = await load_run(upstream.url, api_key="key").send(arrivals(WHOLE))
    assert result.error is None

    misnamed = await harness.upstream(tls=authority.server(), at=("127.0.0.2", 0))
    with pytest.raises(LoadError, match="cannot be reached"):
        await load_run(misnamed.url, api_key="key").send(arrivals(WHOLE))
    assert not misnamed.calls


async def test_a_closed_loop_stops_at_a_refusal_too(target):
    run = load_run(target.url)
    with pytest.raises(LoadError, match="answered 401"):
        await run.send_in_turn(arrivals(*["401"] * 50), concurrency=4)
    assert len(run.results) == 4


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("", "/v1/chat/completions"),
        ("/v1/", "/v1/chat/completions"),
        ("/v1/chat/completions", "/v1/chat/completions"),
        ("/openai/v1?version=2", "/openai/v1/chat/completions?version=2"),
    ],
)
async def test_url_spellings(target, given, path):
    await load_run(target.url + given).send(arrivals(WHOLE))
    assert target.calls[0].target == path


@pytest.mark.parametrize(
    ("url", "api_key"),
    [
        ("127.0.0.1:8000", None),
        ("http://127.0.0.1:port", None),
        ("http://me:s3cret@127.0.0.1", None),
        ("http://127.0.0.1", "s3cret\nmore"),
    ],
)
def test_bad_settings_are_refused_before_any_load(url, api_key):
    with pytest.raises(LoadError, match="must") as raised:
        load_run(url, api_key)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("limit", [{"requests": 0}, {"duration_s": float("inf")}])
def test_a_run_must_be_bounded(limit):
    with pytest.raises(ValueError, match="finite"):
        load_run("http://127.0.0.1", **limit)
