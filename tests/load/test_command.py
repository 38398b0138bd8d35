"""What all load tests do about their target, their flags and their output."""

import asyncio
import json
import os
import pty
import signal
import socket

import pytest

from tests.support.events import DONE, chat_stream, chunk, token, usage
from tests.support.process import COMMAND
from tests.support.tls import Authority
from tests.support.upstream import SSE, healthy, replies
from tests.support.waiting import eventually, free_port

TWO = "--requests 2 --interval 10ms --json"


@pytest.mark.parametrize("test", ["cold", "ttl", "replay", "sweep"])
async def test_a_dry_run_states_the_volume_and_sends_nothing(load, scripted, test):
    upstream = await scripted()
    ran = await load(test, upstream, "--dry-run --json")
    assert (ran.code, upstream.calls) == (0, [])
    planned = ran.json["planned"]
    assert 0 < planned["input_tokens"] < 500_000 and planned["duration_s"] < 1000
    assert f"about {planned['input_tokens']:,} input" in ran.err


@pytest.mark.parametrize(("owner", "forced"), [("vllm", True), ("openai", False)])
async def test_only_an_engine_gets_ignore_eos(load, scripted, owner, forced):
    upstream = await scripted(owner=owner)
    ran = await load("cold", upstream, TWO, "--label a")
    assert [("ignore_eos" in call.json()) for call in upstream.posts] == [forced] * 3
    assert [call.headers["x-tailgate-run"] for call in upstream.posts] == ["a-trial", "a", "a"]
    assert {call.headers["x-tailgate-source"] for call in upstream.posts} == {"load"}
    assert "Answers had only 38% of the tokens asked for" in ran.err


async def test_fields_that_the_target_rejects_are_changed(load, scripted):
    async def strict(call):
        if "max_tokens" in call.json():
            await call.reply({"error": {"message": "Use 'max_completion_tokens' instead."}}, 400)
        elif "stream_options" in call.json():
            await call.reply({"error": {"message": "stream_options is not permitted"}}, 422)
        else:
            await healthy(call)

    upstream = await scripted(strict)
    assert (await load("cold", upstream, TWO)).json["ok"] == 2
    assert upstream.posts[-1].json()["max_completion_tokens"] == 8


async def test_a_target_with_only_the_other_route_is_found(load, scripted):
    upstream = await scripted(
        lambda call: healthy(call) if call.target == "/v1/messages" else call.reply({}, 404)
    )
    assert (await load("cold", upstream, TWO)).json["api"] == "anthropic"
    assert (await load("cold", upstream, TWO, "--api openai")).code == 2


@pytest.mark.parametrize(
    ("api", "header", "value"),
    [("openai", "authorization", "Bearer s3cret"), ("anthropic", "x-api-key", "s3cret")],
)
async def test_the_key_is_sent_and_never_shown(load, scripted, monkeypatch, api, header, value):
    monkeypatch.setenv("KEY", "s3cret")
    upstream = await scripted()
    ran = await load("cold", f"{upstream.url}?key=s3cret", TWO, f"--api {api} --api-key-env KEY")
    assert [call.headers[header] for call in upstream.posts] == [value] * 3
    assert "s3cret" not in ran.out + ran.err


@pytest.mark.parametrize(
    ("status", "message", "cause"),
    [
        (401, "Incorrect API key: s3cret", "answered 401. It refused the API key"),
        (404, "The model `m` does not exist", "doesn't know the model m"),
        (400, "s3cret exceeds the context size", "too long for the model's context"),
        (200, "", "not a stream of events"),
        (302, "", "answered 302. Check the URL"),
    ],
)
async def test_a_refusal_stops_the_run_with_its_cause(
    load, scripted, monkeypatch, status, message, cause
):
    monkeypatch.setenv("KEY", "s3cret")
    upstream = await scripted(replies({"error": {"message": message}}, status))
    ran = await load("replay", upstream, "--json --api-key-env KEY")
    assert (ran.code, ran.out) == (2, "")
    assert cause in ran.err and "s3cret" not in ran.err
    assert len(upstream.posts) <= 2


async def test_an_unknown_model(load, engine):
    ran = await load("sweep", engine, model="n")
    assert ran.code == 2 and ran.err.endswith("It doesn't know the model n. It lists m.")


async def test_an_unreachable_target(load):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ran = await load("ttl", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert ran.code == 2 and "cannot be reached: the connection was refused" in ran.err


@pytest.fixture
def never_connects(monkeypatch):
    async def hang(_):
        await asyncio.Event().wait()

    monkeypatch.setattr("tailgate.net.dialer.Dialer.dial", hang)
    monkeypatch.setattr("tailgate.load.target.CONNECT_TIMEOUT_S", 0.05)
    monkeypatch.setattr("tailgate.load.target._LOOKUP_TIMEOUT_S", 0.05)


async def test_the_trial_does_not_wait_until_the_timeout_to_connect(load, engine, never_connects):
    ran = await load("cold", engine)
    assert ran.code == 2 and "the connection was refused or timed out" in ran.err


async def test_a_target_that_hangs_up_and_a_proxy_that_is_down(load, scripted):
    upstream = await scripted(lambda call: call.raw(b""))
    assert "hung up without an HTTP answer" in (await load("cold", upstream)).err
    proxied = await load("cold", upstream, f"--proxy http://127.0.0.1:{free_port()}")
    assert "the proxy failed" in proxied.err


async def test_a_target_that_hangs_is_named_while_the_run_waits(load, scripted, monkeypatch):
    monkeypatch.setattr("tailgate.runtime.load._SLOW_TRIAL_S", 0.1)
    ran = await load("cold", await scripted(lambda call: call.hang()), "--timeout 500ms")
    assert "The trial request has had no answer for 0.1 s" in ran.err
    assert ran.code == 2 and "no answer within the --timeout of 0.5 s" in ran.err


async def test_no_wait_may_be_among_the_intervals(load, engine):
    ran = await load("ttl", engine, "--intervals 0,100ms --repeats 1 --json")
    assert [row["idle_s"] for row in ran.json["intervals"]] == [0, 0.1]


async def test_a_broken_prompt_file_given_as_a_trace_is_not_quoted(load, scripted, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "s3cret\n')
    ran = await load("replay", await scripted(), "--trace", path)
    assert ran.code == 2 and "line 1" in ran.err and "s3cret" not in ran.err


async def test_tls(load, scripted, tmp_path):
    authority = Authority(tmp_path)
    upstream = await scripted(tls=authority.server())
    assert "TLS failed" in (await load("cold", upstream, TWO)).err
    process = await started(upstream, *TWO.split(), env={"SSL_CERT_FILE": authority.ca})
    assert json.loads((await process.communicate())[0])["ok"] == 2


async def test_a_proxy_is_used_only_if_it_is_named(load, scripted, monkeypatch):
    proxy, target = await scripted(), await scripted()
    monkeypatch.setenv("http_proxy", proxy.url)
    assert ((await load("cold", target, TWO)).json["ok"], proxy.posts) == (2, [])
    assert (await load("cold", target, f"{TWO} --proxy env")).json["ok"] == 2
    assert {call.target for call in proxy.posts} == {f"{target.url}/v1/chat/completions"}


async def test_failures_during_a_run_are_results(load, scripted):
    async def worsening(call):
        match len(upstream.posts):
            case 1 | 2:
                await healthy(call)
            case 3:
                await call.reply({}, 429)
            case 4:
                await call.stream(token(), end=False)
            case 5:
                await call.raw(b"not HTTP\r\n\r\n")
            case _:
                await call.hang()

    upstream = await scripted(worsening)
    ran = await load("cold", upstream, "--requests 5 --interval 100ms --timeout 1.5s --json")
    assert ran.json["errors"] == {"truncated": 2, "status_429": 1, "timeout": 1}
    outcomes = {record["outcome"] for record in ran.json["records"]}
    assert outcomes == {"ok", "upstream_error", "truncated", "first_token_timeout"}
    assert ran.json["all"]["total_ms"]["p50"] >= 1490


@pytest.mark.parametrize("way", ["plain", "tls", "proxy"])
async def test_a_connection_that_closes_just_after_its_answer_is_not_used_again(
    load, scripted, way, tmp_path
):
    async def like_llamacpp(call):
        await healthy(call)
        await asyncio.sleep(0.01)
        call.ended = False

    flags = "--concurrency 1 --requests 5 --json"
    if way == "tls":
        authority = Authority(tmp_path)
        upstream = await scripted(like_llamacpp, tls=authority.server())
        env = {"SSL_CERT_FILE": authority.ca}
        process = await started(upstream, *flags.split(), env=env, test="sweep")
        found = json.loads((await process.communicate())[0])
    else:
        upstream = await scripted(like_llamacpp)
        if way == "proxy":
            flags += f" --proxy {upstream.url}"
        found = (await load("sweep", upstream, flags)).json
    assert found["ok"] == 5


async def test_a_proxy_s_connection_is_used_again_once_it_has_settled(load, scripted, monkeypatch):
    proxy = await scripted()
    monkeypatch.setenv("http_proxy", proxy.url)
    await load("cold", proxy, "--requests 4 --interval 500ms --proxy env")
    assert len({call.writer for call in proxy.posts[1:]}) < 4


async def test_a_run_in_which_all_fails(load, scripted, tmp_path):
    upstream = await scripted(lambda c: c.reply({}, 503) if upstream.posts[1:] else healthy(c))
    for test, flags in [("sweep", ""), ("ttl", "--intervals 1s"), ("cold", "--requests 2")]:
        upstream.posts.clear()
        ran = await load(test, upstream, flags, "--html", tmp_path / "r.html")
        assert ran.code == 1 and "No request succeeded" in ran.words and "status 503" in ran.words
        assert "Agent chain" not in ran.words


async def test_a_stream_that_ends_with_its_connection_and_its_time_per_token(load, scripted):
    async def old_style(call):
        await call.start(headers=SSE, chunked=False)
        for event in [
            token("a"),
            token("b"),
            token("c"),
            token("d"),
            chunk("stop"),
            usage(output=7),
        ]:
            await call.raw(event)
            await call.pause(0.03)

    found = (await load("cold", await scripted(old_style), TWO)).json
    for record in found["records"]:
        assert record["outcome"] == "ok"
        assert 0 < 6 * record["tpot_ms"] <= record["total_ms"] - record["ttft_ms"]


@pytest.mark.parametrize(
    ("test", "flags", "cause"),
    [
        ("ttl", "--intervals 1s,soon", "--intervals: 'soon' is not a duration"),
        ("ttl", "--intervals ,", "1 to 100 values"),
        ("cold", "--duration 0", "above zero"),
        ("cold", "--hit-rate 90", "write 0.9 or 90%"),
        ("cold", "--api-key-env sk-s3cret", "the variable it names is unset"),
        ("cold", "--html /no/such/folder/r.html", "cannot be written"),
        ("cold", "--label é", "printable ASCII"),
        ("sweep", "--concurrency 1.5", "whole numbers"),
        ("sweep", "--rates 1 --up-to 4", "only one of"),
        ("sweep", "--rates 1e6", "a run may send 1,000,000 requests"),
        ("replay", "--rate nan", "--rate: nan is not a number above 0"),
        *(
            ("replay", f"--trace ok.jsonl --input-scale {scale}", "is not a number above 0")
            for scale in ("0", "-1", "nan", "inf")
        ),
        ("replay", "--rate 1e6 --duration 1h", "a run may send"),
        ("replay", "--since 1h", "--since is for --records, not for Zipf traffic"),
        ("replay", "--trace t --rate 9", "--rate is for --prompts or Zipf traffic"),
        ("replay", "--trace t --prompts p", "only one of --trace and --prompts"),
        ("replay", "--prompts ok.jsonl --html ok.jsonl", "already uses that file"),
        ("replay", "--trace bad.jsonl", "bad.jsonl: line 2: "),
        ("replay", "--prompts bad.jsonl", "bad.jsonl, line 2: "),
    ],
)
async def test_bad_input_is_named_before_any_load(
    load, scripted, tmp_path, monkeypatch, test, flags, cause
):
    monkeypatch.chdir(tmp_path)
    good = {"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [], "prompt": "p"}
    (tmp_path / "ok.jsonl").write_text(json.dumps(good))
    (tmp_path / "bad.jsonl").write_text(json.dumps(good) + '\n{"timestamp": \n')
    upstream = await scripted()
    ran = await load(test, upstream, flags)
    assert (ran.code, upstream.calls) == (2, [])
    assert cause in ran.err and "s3cret" not in ran.err


async def started(upstream, *flags, env=None, stderr=asyncio.subprocess.PIPE, test="cold"):
    return await asyncio.create_subprocess_exec(
        *(*COMMAND, "load", test, "--url", upstream.url, "--model", "m", *flags),
        stdout=asyncio.subprocess.PIPE,
        stderr=stderr,
        env=os.environ | (env or {}),
    )


async def test_ctrl_c_keeps_the_results_and_a_terminal_gets_a_progress_bar(scripted):
    async def stalling(call):
        stalls = len(upstream.posts) > 3
        await call.stream(*([token(), asyncio.Event(), DONE] if stalls else chat_stream()))

    upstream = await scripted(stalling)
    terminal, other_end = pty.openpty()
    flags = ("--interval", "300ms", "--json")
    process = await started(upstream, *flags, env={"TERM": "xterm"}, stderr=other_end)
    await eventually(lambda: len(upstream.posts) > 4, 60)
    process.send_signal(signal.SIGINT)
    found = json.loads((await process.communicate())[0])
    shown = os.read(terminal, 65536).decode()
    os.close(terminal), os.close(other_end)
    assert (process.returncode, found["interrupted"]) == (130, True)
    assert (found["ok"], found["errors"]) == (2, {}) and found["cancelled"] >= 2
    assert "/100" in shown
