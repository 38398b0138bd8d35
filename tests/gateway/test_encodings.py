"""How a body is encoded, framed or labelled doesn't decide whether it is routed and measured."""

import asyncio
import gzip
import json
import zlib
from urllib.parse import urlsplit

import brotli
import pytest
from backports import zstd

from tailgate.wire.framing import decoders_for
from tests.support.events import DONE, chat_body, chat_stream, chunk, completion, gemini, sse, token
from tests.support.upstream import SSE, replies, streams

MEGABYTE = 1 << 20
PACKERS = {
    "gzip": gzip.compress,
    "X-GZIP": gzip.compress,
    "deflate": zlib.compress,
    "br": lambda data: brotli.compress(data, quality=1),
    "zstd": zstd.compress,
    "zstd, gzip": lambda data: gzip.compress(zstd.compress(data)),
}
WITHOUT_USAGE = token() * 3 + chunk("stop") + DONE


async def two_pools(harness, **settings):
    first, second = [await harness.upstream(engine="vllm", models=[m]) for m in "ab"]
    pools = [
        {"name": model, "models": [model], "replicas": [upstream.url]}
        for model, upstream in (("a", first), ("b", second))
    ]
    return second, await harness.gateway(pools=pools, **settings)


def for_second_pool(words=1):
    messages = [{"role": "user", "content": "héllo " * words}]
    return json.dumps(chat_body(model="b", messages=messages), ensure_ascii=False)


@pytest.mark.parametrize("words", [1, 100_000])
async def test_an_encoded_request_is_routed_and_measured_like_a_plain_one(harness, words):
    upstream, gateway = await two_pools(harness)
    text = for_second_pool(words)
    plain = text.encode()
    forms = [
        (plain, {}),
        *((pack(plain), {"content-encoding": name}) for name, pack in PACKERS.items()),
        (gzip.compress(plain), {"content-encoding": "gzip", "content-md5": "stale"}),
        (text.encode("utf-16"), {"content-type": "application/json; charset=utf-16"}),
        (gzip.compress(text.encode("utf-32-be")), {"content-encoding": "gzip"}),
    ]
    for body, headers in forms:
        assert (await gateway.send(body, headers=headers)).body == WITHOUT_USAGE, headers
        record, call, first = await gateway.record(), upstream.calls[-1], gateway.records[0]
        assert (record.pool, record.output_tokens, record.prompt_bytes) == ("b", 3, len(plain))
        assert record.prefix == first.prefix
        assert call.body == upstream.calls[0].body
        assert call.headers["content-type"] == "application/json"
        assert not call.headers.keys() & {"content-encoding", "content-md5"}
    await gateway.assert_nothing_left()


async def test_a_transfer_coding_is_undone_too(harness):
    upstream, gateway = await two_pools(harness)
    packed = gzip.compress(for_second_pool().encode())
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(packed), packed)
    _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(gateway.url).port)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: g\r\ntransfer-encoding: gzip, chunked"
    writer.write(head + b"\r\n\r\n" + body)
    assert (await gateway.record()).pool == upstream.calls[0].json()["model"] == "b"
    writer.close()


@pytest.mark.parametrize("label", ["gzip", "br", "zstd", "rot13"])
async def test_a_plain_request_with_a_wrong_label_is_routed(harness, label):
    _, gateway = await two_pools(harness)
    await gateway.send(for_second_pool().encode(), headers={"content-encoding": label})
    record = await gateway.record()
    assert (record.pool, record.output_tokens) == ("b", 3)


@pytest.mark.parametrize(("path", "cut"), [("/v1/chat/completions", -9), ("/v1/files", None)])
async def test_a_broken_body_and_an_upload_go_on_as_they_came(harness, path, cut):
    upstream, gateway = await harness.pair(replies({}))
    packed = gzip.compress(json.dumps(chat_body()).encode())[:cut]
    await gateway.send(packed, path, {"content-encoding": "gzip"})
    (call,) = upstream.calls
    assert (call.body, call.headers["content-encoding"]) == (packed, "gzip")
    await gateway.assert_nothing_left()


@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd", "zstd, gzip"])
async def test_the_size_limit_holds_for_what_a_request_expands_to(harness, encoding):
    upstream, gateway = await harness.pair(replies({}), limits={"body": MEGABYTE})
    for size, status in ((MEGABYTE, 200), (MEGABYTE + 1, 413)):
        packed = PACKERS[encoding](b" " * size)
        assert (await gateway.send(packed, headers={"content-encoding": encoding})).status == status
    assert [len(call.body) for call in upstream.calls] == [MEGABYTE]
    await gateway.assert_nothing_left()


@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd"])
def test_a_body_expands_in_short_steps(encoding):
    (decoder,) = decoders_for([(b"content-encoding", encoding.encode())])
    sizes = [len(piece) for piece in decoder.pieces(PACKERS[encoding](b" " * 16 * MEGABYTE))]
    assert (sum(sizes), decoder.is_complete) == (16 * MEGABYTE, True)
    assert max(sizes) <= MEGABYTE / 2


async def test_the_loop_turns_while_a_request_expands(harness):
    _, gateway = await harness.pair(limits={"body": 32 * MEGABYTE})
    bomb = gzip.compress(b" " * MEGABYTE) * 40
    sending = asyncio.create_task(gateway.send(bomb, headers={"content-encoding": "gzip"}))
    held = set()
    while not sending.done():
        held.add(gateway.services.body_memory.used)
        await asyncio.sleep(0)
    assert sending.result().status == 413
    assert len({size for size in held if size > MEGABYTE}) >= 4


@pytest.mark.parametrize("file_bytes", [10, 300_000])
@pytest.mark.parametrize("name", [b'"model"', b"model"])
async def test_a_forms_model_is_found_between_its_files(harness, name, file_bytes):
    _, gateway = await two_pools(harness)
    field = b"--x\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
    file = field % (b'"image"', b"\xff" * file_bytes)
    await gateway.send(file + field % (name, b"b") + file + b"--x--\r\n", "/v1/images/edits")
    assert (await gateway.record()).pool == "b"


@pytest.mark.parametrize("encoding", PACKERS)
async def test_a_compressed_answer_is_measured(harness, encoding):
    pack, label = PACKERS[encoding], [("content-encoding", encoding)]
    packed = pack(json.dumps(completion()).encode())
    upstream, gateway = await harness.pair(replies(packed, headers=label), engine="vllm")
    assert (await gateway.send(chat_body(False))).body == packed
    upstream.handler = streams(pack(b"".join(chat_stream())), headers=[*SSE, *label])
    received = await gateway.send()
    assert (received.body, received.headers.get("content-encoding")) == (WITHOUT_USAGE, None)
    assert [(await gateway.record()).output_tokens for _ in range(2)] == [3, 3]


@pytest.mark.parametrize("label", ["application/json", "text/plain", None])
@pytest.mark.parametrize("asked", [True, False])
async def test_a_stream_is_one_whatever_its_label(harness, label, asked):
    whole = b"\n" + b"".join(chat_stream())
    steps = [whole[:1], 0.01, whole[1:3], 0.01, whole[3:]]
    handler = streams(*steps, headers=[("content-type", label)] if label else [])
    _, gateway = await harness.pair(handler, engine="vllm")
    assert (await gateway.send(chat_body(asked))).body == (
        b"\n" + WITHOUT_USAGE if asked else whole
    )
    record = await gateway.record()
    assert (record.outcome, record.stream, record.chunks, record.output_tokens) == (
        "ok",
        True,
        3,
        3,
    )


@pytest.mark.parametrize("padding", [b"", b" \n", b"\xef\xbb\xbf"])
async def test_a_document_labelled_as_a_stream_is_one_whole_answer(harness, padding):
    body = padding + json.dumps(completion()).encode()
    upstream, gateway = await harness.pair(streams(body), engine="vllm")
    received = await gateway.send()
    assert (received.body, received.broken, len(upstream.calls)) == (body, False, 1)
    record = await gateway.record()
    assert (record.outcome, record.stream, record.output_tokens) == ("ok", False, 3)


async def test_geminis_two_forms_are_told_apart_without_the_label(harness):
    event = gemini({"text": "a"}, finish="STOP", promptTokenCount=4, candidatesTokenCount=6)
    upstream, gateway = await harness.pair()
    for body, headers in ((json.dumps([event]).encode(), SSE), (sse(event), [])):
        upstream.handler = streams(body, headers=headers)
        assert (await gateway.send({}, "/v1beta/models/g:streamGenerateContent")).body == body
        record = await gateway.record()
        assert (record.outcome, record.chunks, record.output_tokens) == ("ok", 1, 6)


async def test_a_mislabelled_stream_that_never_starts_times_out(harness):
    handler = streams(then="hang", headers=[("content-type", "text/plain")])
    _, gateway = await harness.pair(handler, timeouts={"first_token": "100ms"})
    assert (await gateway.send()).status == 504
