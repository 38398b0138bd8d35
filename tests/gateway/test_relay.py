"""What crosses the gateway, in both directions."""

import gzip
import json
import re
import zlib

import pytest

from tailgate.wire.openai import ChatReader
from tests.support import events
from tests.support.events import CHAT, DONE, chat_body, chat_stream, chunk, completion, token
from tests.support.upstream import SSE, healthy, replies, streams

ODD_BODY = (
    b'{ "stream" : true,\n"model":"m","x_new":[1.0,1e3,"\\u00e9"],"messages":[{"role":"user",'
    b'"content":[{"type":"text","text":"a","cache_control":{"type":"ephemeral"}}]}] }\n'
)


@pytest.mark.usefixtures("both_ways")
async def test_the_stages_of_a_stream_add_up(harness):
    upstream, gateway = await harness.pair(streams(0.05, token(), 0.05, token(), 0.05, DONE))
    received = await gateway.send()
    r = await gateway.record()
    early = r.upload_ms + r.gateway_ms + r.wait_ms + r.retry_ms + r.connect_ms
    assert r.ttft_ms == pytest.approx(early + r.upstream_ttft_ms, abs=0.01)
    assert r.total_ms == pytest.approx(r.ttft_ms + r.decode_ms + r.finish_ms, abs=0.01)
    assert r.headers_ms < r.upstream_ttft_ms
    assert r.upstream_ttft_ms >= 48
    assert r.gaps == [(r.ttft_ms, r.decode_ms)]
    assert (r.output_tokens, r.tpot_ms) == (None, None)
    assert received.headers["x-tailgate-replica"] == r.replica == upstream.name
    assert received.headers["x-tailgate-wait-ms"] == "0"
    assert received.headers["x-tailgate-upstream-request-id"] == "chatcmpl-1"
    assert f"connect;dur={r.connect_ms}," in received.headers["server-timing"]


@pytest.mark.usefixtures("both_ways")
async def test_an_answer_that_is_not_streamed_has_no_first_token(harness):
    _, gateway = await harness.pair()
    assert (await gateway.send(chat_body(False))).json() == completion()
    r = await gateway.record()
    assert (r.stream, r.finish_reason, r.output_tokens) == (False, "stop", 3)
    assert (r.ttft_ms, r.tpot_ms, r.chunks, r.stalls) == (None, None, None, None)


@pytest.mark.parametrize("body", [b'{"model": "m", "stream": tr', b"", b"\xff\xfe", b"[" * 100_000])
async def test_malformed_json_goes_upstream_untouched(harness, body):
    upstream, gateway = await harness.pair(replies({"error": {}}, 400), engine="vllm")
    assert (await gateway.send(body)).status == 400
    assert [call.body for call in upstream.calls] == [body]
    record = await gateway.record()
    assert (record.outcome, record.model, record.prompt_bytes) == ("client_error", None, len(body))


@pytest.mark.usefixtures("both_ways")
async def test_path_query_body_and_headers_arrive_as_sent(harness):
    answer_headers = [*SSE, ("set-cookie", "a=1"), ("set-cookie", "b=2"), ("keep-alive", "max=1")]
    upstream, gateway = await harness.pair(
        streams(*chat_stream(), headers=answer_headers), engine="vllm", pool={"inject_usage": "off"}
    )
    path = "/openai/deployments/a%20b/chat/completions?api-version=1&q=%2F"
    headers = ["x-twice: 1", "x-twice: 2", "connection: x-hop", "x-hop: 1", "te: trailers"]
    headers += ["x-forwarded-for: 192.0.2.9", "x-tailgate-user: ann", "authorization: Bearer k"]
    reader, writer = await gateway.open(ODD_BODY, path, headers)
    head = await reader.readuntil(b"\r\n\r\n")
    (call,) = upstream.calls
    assert (call.target, call.body) == (path, ODD_BODY)
    assert [value for name, value in call.header_list if name == "x-twice"] == ["1", "2"]
    assert call.headers.keys() == {
        *("host", "x-twice", "authorization", "x-request-id", "traceparent"),
        *("accept-encoding", "x-forwarded-for", "content-length"),
    }
    assert call.headers["host"] == upstream.name
    assert call.headers["x-forwarded-for"] == "192.0.2.9, 127.0.0.1"
    assert re.findall(rb"set-cookie: (\S+)", head) == [b"a=1", b"b=2"]
    assert b"keep-alive" not in head
    assert (await gateway.record()).model == "a b"
    writer.close()


@pytest.mark.parametrize(
    ("base", "asked", "sent"),
    [
        ("/v1", CHAT, CHAT),
        ("/v1/", "/chat/completions", CHAT),
        ("/team/v1", CHAT, f"/team{CHAT}"),
        ("/team", CHAT, f"/team{CHAT}"),
        ("/openai/v1", f"/openai{CHAT}", f"/openai{CHAT}"),
    ],
)
async def test_a_url_works_with_or_without_v1(harness, base, asked, sent):
    upstream = await harness.upstream()
    await (await harness.gateway(upstream.url + base)).send(path=asked)
    assert upstream.calls[0].target == sent


@pytest.mark.usefixtures("both_ways")
async def test_request_ids_are_kept_replaced_or_made_unique(harness):
    upstream, gateway = await harness.pair()
    for given in ("a/b c", "a/b c", "x" * 129, b"caf\xe9"):
        received = await gateway.send(headers={"x-request-id": given})
        record = await gateway.record()
        assert received.headers["x-request-id"] == record.request_id
        assert record.request_id == (given if given == "a/b c" else record.record_id)
    first, second = (call.headers["x-request-id"] for call in upstream.calls[:2])
    assert first == "a/b c"
    assert second.startswith("a/b c-")
    stored = await gateway.stored("a/b c", count=2)
    assert [r["record_id"] for r in stored] == [r.record_id for r in gateway.records[:2]]
    assert (await gateway.admin("/requests/unknown")).status_code == 404


async def test_labels_are_recorded_and_people_are_fingerprints(harness):
    _, gateway = await harness.pair()
    labels = {f"x-tailgate-{name}": name.upper() for name in ("app", "template", "run")}
    labels |= {"x-tailgate-class": "Batch", "x-session-id": "s1", "x-stainless-retry-count": "2"}
    await gateway.send(headers=labels | {"x-tailgate-user": "ann"})
    await gateway.send(chat_body(user="ann"))
    await gateway.send(chat_body(user="bob"))
    first, second, third = [await gateway.record() for _ in range(3)]
    assert (first.app, first.template, first.run) == ("APP", "TEMPLATE", "RUN")
    assert (first.request_class, first.client_retry) == ("batch", 2)
    assert (second.request_class, second.session) == ("interactive", None)
    assert first.user == second.user != third.user
    assert re.fullmatch("[0-9a-f]{48}", first.user + first.session)


@pytest.mark.usefixtures("both_ways")
async def test_usage_is_injected_without_disturbing_the_body(harness):
    upstream, gateway = await harness.pair(engine="vllm")
    received = await gateway.send(ODD_BODY)
    option = b',"stream_options":{"include_usage":true}'
    assert upstream.calls[0].body.replace(option, b"") == ODD_BODY != upstream.calls[0].body
    assert received.body == token() * 3 + chunk("stop") + DONE
    assert (await gateway.record()).output_tokens == 3


@pytest.mark.parametrize(
    ("engine", "setting", "body", "injected"),
    [
        (None, "auto", chat_body(), True),
        (None, "on", chat_body(), True),
        ("vllm", "off", chat_body(), False),
        ("vllm", "auto", chat_body(False), False),
        ("vllm", "auto", chat_body(stream_options=None), True),
        ("vllm", "auto", chat_body(stream_options={"include_usage": False, "other": 1}), True),
        ("vllm", "auto", chat_body(stream_options={"include_usage": True}), False),
    ],
)
async def test_when_usage_is_injected(harness, engine, setting, body, injected):
    upstream, gateway = await harness.pair(engine=engine, pool={"inject_usage": setting})
    received = await gateway.send(body)
    options = (body.get("stream_options") or {}) | {"include_usage": True}
    assert upstream.calls[0].json() == (body | {"stream_options": options} if injected else body)
    assert (b"usage" in received.body) != injected


async def test_an_upstream_that_rejects_the_option_gets_the_original_and_is_remembered(harness):
    async def picky(call):
        await (call.reply({}, 400) if b"stream_options" in call.body else healthy(call))

    upstream, gateway = await harness.pair(picky, engine="vllm")
    assert [(await gateway.send()).status for _ in range(2)] == [200, 200]
    assert [b"stream_options" in call.body for call in upstream.calls] == [True, False, False]
    assert [failed.reason for failed in gateway.records[0].failed_attempts] == ["usage_rejected"]


async def test_a_callers_own_400_does_not_turn_injection_off(harness):
    upstream, gateway = await harness.pair(replies({"error": "too long"}, 400), engine="vllm")
    assert (await gateway.send()).json() == {"error": "too long"}
    upstream.handler = healthy
    await gateway.send()
    upstream.handler = replies({"error": "too long"}, 400)
    assert (await gateway.send()).json() == {"error": "too long"}
    assert [b"stream_options" in call.body for call in upstream.calls] == [True, False, True, True]


def compressed_events(encoding):
    packer = zlib.compressobj(wbits={"gzip": 31, "deflate": 15, "bare deflate": -15}[encoding])
    pieces = [packer.compress(e) + packer.flush(zlib.Z_SYNC_FLUSH) for e in chat_stream()]
    return [*pieces, packer.flush()]


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "bare deflate"])
@pytest.mark.usefixtures("both_ways")
async def test_a_compressed_stream_is_relayed_raw_and_measured(harness, encoding):
    pieces, encoding = compressed_events(encoding), encoding.removeprefix("bare ")
    handler = streams(*pieces, headers=[*SSE, ("content-encoding", encoding)])
    upstream, gateway = await harness.pair(handler)
    received = await gateway.send(headers={"accept-encoding": "gzip"})
    assert upstream.calls[0].headers["accept-encoding"] == "identity"
    assert (received.body, received.headers["content-encoding"]) == (b"".join(pieces), encoding)
    record = await gateway.record()
    assert (record.outcome, record.chunks, record.output_tokens) == ("ok", 3, 3)


@pytest.mark.usefixtures("both_ways")
async def test_a_compressed_stream_loses_the_injected_chunk_too(harness):
    handler = streams(*compressed_events("gzip"), headers=[*SSE, ("content-encoding", "gzip")])
    _, gateway = await harness.pair(handler, engine="vllm")
    received = await gateway.send()
    assert received.body == token() * 3 + chunk("stop") + DONE
    assert "content-encoding" not in received.headers


@pytest.mark.usefixtures("both_ways")
async def test_a_compressed_body_is_relayed_raw_and_measured(harness):
    packed = gzip.compress(json.dumps(completion()).encode())
    _, gateway = await harness.pair(replies(packed, headers=[("content-encoding", "gzip")]))
    assert (await gateway.send(chat_body(False))).body == packed
    assert (await gateway.record()).output_tokens == 3


@pytest.mark.parametrize("encoding", ["compress", "gzip"])
async def test_an_unreadable_encoding_is_relayed_unmeasured(harness, encoding):
    handler = streams(b"\x0b\x02\x80", headers=[*SSE, ("content-encoding", encoding)])
    _, gateway = await harness.pair(handler)
    received = await gateway.send()
    assert (received.body, received.broken) == (b"\x0b\x02\x80", False)
    record = await gateway.record()
    assert (record.outcome, record.ttft_ms) == ("ok", None)


async def test_a_fault_in_measuring_does_not_harm_the_stream(harness, monkeypatch, caplog):
    def explode(self, choice):
        raise KeyError("SECRET")

    monkeypatch.setattr(ChatReader, "_token_in", explode)
    _, gateway = await harness.pair()
    received = await gateway.send()
    assert (received.body, received.broken) == (b"".join(chat_stream()), False)
    assert (await gateway.record()).outcome == "ok"
    assert "KeyError" in caplog.text
    assert "SECRET" not in caplog.text


@pytest.mark.usefixtures("both_ways")
async def test_a_websocket_upgrade_gets_501(harness):
    upstream, gateway = await harness.pair()
    headers = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    received = await gateway.send(path="/v1/realtime", method="GET", headers=headers)
    assert (received.status, upstream.calls) == (501, [])
    assert "WebSocket" in received.json()["error"]["message"]


@pytest.mark.usefixtures("both_ways")
async def test_a_chunked_upload_and_100_continue(harness):
    upstream, gateway = await harness.pair()
    reader, writer = await gateway.open(b"", headers=["expect: 100-continue"], length="chunked")
    assert b"100 Continue" in await reader.readuntil(b"\r\n\r\n")
    writer.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(ODD_BODY), ODD_BODY))
    await reader.readuntil(DONE)
    assert upstream.calls[0].body == ODD_BODY
    assert "expect" not in upstream.calls[0].headers
    writer.close()


@pytest.mark.usefixtures("both_ways")
async def test_a_redirect_to_the_replica_leads_back_through_the_gateway(harness):
    upstream, gateway = await harness.pair()
    upstream.handler = replies(b"", 307, [("location", upstream.url + CHAT)])
    assert (await gateway.send(path=f"{CHAT}/")).headers["location"] == gateway.prefix + CHAT
    await gateway.record()
    assert await gateway.metric("gen_ai_server_request_duration_seconds_count") == 0


async def test_a_stream_that_ends_before_its_cached_count_is_no_miss(harness):
    start = events.anthropic_start() + events.anthropic_delta(text="a")
    counts = {"input_tokens": 1, "cache_read_input_tokens": 9, "output_tokens": 1}
    end = events.typed("message_delta", delta={"stop_reason": "end_turn"}, usage=counts)
    upstream, gateway = await harness.pair()
    for upstream.handler in (streams(start, end), streams(start, then="close")):
        await gateway.send(path="/v1/messages")
    assert [(await gateway.record()).cache for _ in range(2)] == ["hit", "unknown"]
