"""Our client beside httpx's, on real sockets."""

import asyncio
import contextlib

import httpx
import pytest

from tailgate.net.connections import Connections
from tailgate.net.transport import Origin, UpstreamRequest
from tests.support.odd_responses import (
    CHUNKED,
    CHUNKS,
    CUT_OFF,
    HARMLESS,
    LEGAL,
    MALFORMED,
    OK,
    REPAIRABLE,
    SIZED,
)
from tests.support.receiver import Heard
from tests.support.tls import UNUSED_TLS

HUNG_UP = (OSError, RuntimeError, asyncio.CancelledError)
arrivals = pytest.mark.parametrize("dripped", [False, True], ids=["at once", "byte by byte"])


async def by_httpx(url, method, body):
    async with httpx.AsyncHTTPTransport(verify=UNUSED_TLS) as transport:
        try:
            response = await transport.handle_async_request(
                httpx.Request(method, url, content=body)
            )
            content = b"".join([piece async for piece in response.aiter_raw()])
        except httpx.TransportError:
            return "error"
    return comparable(response.status_code, response.headers.raw, content)


async def by_ours(transport, method, body):
    headers = [(b"host", b"replica"), (b"content-length", b"%d" % len(body))]
    transport.send(UpstreamRequest(method, b"/", headers, body), heard := Heard())
    ending = await heard.ending
    await transport.aclose()
    assert heard.in_legal_order
    return comparable(heard.status, heard.headers, heard.body) if ending == "end" else ending


def comparable(status, headers, body):
    # h11 rewrites the value of this one, which is never forwarded.
    return status, [(n.lower(), v) for n, v in headers if n.lower() != b"transfer-encoding"], body


async def readings_from(answer, method, body):
    """By httpx and by our client. An error is given by its name."""
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        origin = Origin.parse(url)
        return (
            await by_httpx(url, method, body),
            await by_ours(Connections(origin), method, body),
        )


async def readings(raw, dripped=False, method="POST", body=b"{}"):
    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(*HUNG_UP):
            await reader.readuntil(b"\r\n\r\n")
            for piece in [raw[at : at + 1] for at in range(len(raw))] if dripped else [raw]:
                writer.write(piece)
                for _ in range(6):  # until the client has read it
                    await asyncio.sleep(0)
            writer.write_eof()
            while await reader.read(1 << 20):
                pass

    return await readings_from(answer, method, body)


@arrivals
@pytest.mark.parametrize("case", LEGAL)
async def test_an_odd_response_reads_the_same(case, dripped):
    stock, ours = await readings(LEGAL[case], dripped)
    assert stock != "error"
    assert ours == stock


@arrivals
@pytest.mark.parametrize("case", CUT_OFF)
async def test_a_response_that_is_cut_off_is_a_reset(case, dripped):
    assert await readings(CUT_OFF[case], dripped) == ("error", "reset")


@arrivals
@pytest.mark.parametrize("case", MALFORMED)
async def test_a_malformed_response_is_named_as_such(case, dripped):
    assert await readings(MALFORMED[case], dripped) == ("error", "bad_response")


@pytest.mark.parametrize("case", HARMLESS)
async def test_our_client_overlooks_a_harmless_fault(case):
    expected = (200, [(b"content-length", b"4")], b"body")
    assert await readings(HARMLESS[case]) == ("error", expected)


@pytest.mark.parametrize("case", REPAIRABLE)
async def test_our_client_refuses_what_httpx_repairs(case):
    """Parsers that repair these differently disagree on where a response ends, and the next
    one on the connection is another client's. So llhttp's leniencies stay off."""
    stock, ours = await readings(REPAIRABLE[case])
    assert stock[2] == b"body"
    assert ours == "bad_response"


async def test_our_client_refuses_a_tab_after_chunked():
    """It is legal, but llhttp then takes the chunks' framing for part of the body."""
    raw = OK + b"transfer-encoding: chunked\t\r\n\r\n" + CHUNKS
    assert await readings(raw) == ((200, [], b"body"), "bad_response")


@arrivals
@pytest.mark.parametrize(
    "raw",
    [OK + b"content-length: 9\r\n\r\n", CHUNKED, OK + b"\r\n", OK + SIZED],
    ids=["length", "chunked", "neither", "a body all the same"],
)
async def test_the_answer_to_head_has_no_body(raw, dripped):
    stock, ours = await readings(raw, dripped, "HEAD", b"")
    assert stock[2] == b""
    assert ours == stock


async def test_an_answer_that_comes_during_the_upload():
    refusal = b"HTTP/1.1 413 Large\r\n" + SIZED
    expected = (413, [(b"content-length", b"4")], b"body")
    assert await readings(refusal, body=bytes(16 << 20)) == (expected,) * 2


async def test_an_answer_outlives_the_reset_of_an_unread_upload():
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Large\r\n" + SIZED)
        writer.close()

    _, ours = await readings_from(refuse, "POST", bytes(16 << 20))
    assert ours == (413, [(b"content-length", b"4")], b"body")


async def test_a_large_head():
    stock, ours = await readings(OK + b"x-a: %b\r\n" % (b"a" * 1000) * 90 + SIZED)
    assert len(stock[1]) == 91
    assert ours == stock
