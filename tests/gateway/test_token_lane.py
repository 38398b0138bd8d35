"""Reads that skip the HTTP parser must reach the client and the record as parsed ones do."""

from random import Random

import pytest

from tailgate.gateway.timing import TokenLane
from tests.support.events import chat_body, chat_stream, chunk, token
from tests.support.upstream import streams

# 60 letters take an event's length from two hex digits to three.
TEXTS = ["a", " word", '"', "\\", "\n", "é", "", *("x" * size for size in range(60, 200, 20))]


@pytest.fixture
def taken(monkeypatch):
    reads, take = [], TokenLane.take
    monkeypatch.setattr(TokenLane, "take", lambda *at: take(*at) and not reads.append(at[1]))
    return reads


def framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def sends(reads, chunked=True):
    async def handler(call):
        await call.start(chunked=chunked)
        for read in reads:
            await call.raw(read)
            await call.settle()
        if chunked:
            await call.end()

    return handler


async def test_lookalikes_take_the_lane_and_are_all_counted(harness, taken):
    events = [token(text) for text in TEXTS * 3 if text] + chat_stream()[-2:]
    _, gateway = await harness.pair(sends(map(framed, events)))
    assert (await gateway.send()).body == b"".join(events)
    assert (await gateway.record()).chunks == len(events) - 2
    assert len(taken) > len(events) // 2


async def test_tokens_that_come_in_one_read_take_the_lane_together(harness, taken):
    events = [*(chunk(reasoning=text) for text in "abcdef"), *chat_stream()[-2:]]
    together = b"".join(map(framed, events[2:5]))
    _, gateway = await harness.pair(
        sends([*map(framed, events[:2]), together, *map(framed, events[5:])])
    )
    assert (await gateway.send()).body == b"".join(events)
    record = await gateway.record()
    assert (record.chunks, record.reads, record.first_answer_ms) == (6, 4, None)
    assert together in taken


@pytest.mark.parametrize("seed", range(20))
async def test_any_framing_and_any_cuts_give_the_same_stream(harness, seed):
    rng = Random(seed)
    events, reads, tokens = [], [], 0
    for _ in range(60):
        text = rng.choice(TEXTS)
        event = rng.choice([token(text)] * 8 + [chunk(reasoning=text), b": ping\n\n"])
        tokens += bool(text) and event.startswith(b"data")
        events.append(event)
        whole = framed(event)
        cut = rng.randrange(1, len(event))
        reads += rng.choice(
            [[whole]] * 8
            + [
                [whole[:cut], whole[cut:]],
                [whole[:-2], whole[-2:]],
                [framed(event[:cut]), framed(event[cut:])],
                [b"0%X;name=value\r\n%b\r\n" % (len(event), event)],
            ]
        )
    events += chat_stream()[-2:]
    _, gateway = await harness.pair(sends([*reads, *map(framed, events[-2:])]))
    assert (await gateway.send()).body == b"".join(events)
    assert (await gateway.record()).chunks == tokens


@pytest.mark.parametrize("chunked", [True, False])
async def test_body_bytes_that_look_like_a_chunk_stay_body_bytes(harness, taken, chunked):
    reads = [*[token("a")] * 4, framed(token("b")), b"\n", *chat_stream()[-2:]]
    body = b"".join(reads)
    reads = [b"%x\r\n" % len(body), *reads, b"\r\n"] if chunked else reads
    _, gateway = await harness.pair(sends(reads, chunked))
    assert ((await gateway.send()).body, taken) == (body, [])


async def test_a_stall_in_the_lane_is_counted(harness, taken):
    async def stalls(call):
        await call.start()
        for number in range(8):
            await call.send(token(str(number)))
            await call.pause(0.5 if number == 5 else 0.01)
        await call.send(b"".join(chat_stream()[-2:]))
        await call.end()

    _, gateway = await harness.pair(stalls, timeouts={"stall": 0.4})
    await gateway.send()
    assert (await gateway.record()).stalls == 1
    assert framed(token("6")) in taken


@pytest.mark.parametrize("choices", [1, 4])
async def test_routing_reads_the_gaps_of_a_single_choice_only(harness, choices):
    _, gateway = await harness.pair(streams(token(), then="hang"))
    reader, writer = await gateway.open(chat_body(n=choices))
    await reader.readuntil(token())
    (lease,) = gateway.services.fleet.pools[0].replicas[0].leases
    assert (lease.has_token, lease.stream is not None) == (True, choices == 1)
    writer.close()
