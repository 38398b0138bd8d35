"""The table of phases, the ways that requests take through it, and being stopped in each."""

import asyncio
import socket
from itertools import product

import pytest

from tailgate.gateway.phases import MOVES, IllegalMove, Phase, Timeline
from tests.support.events import chat_body, chat_stream, token
from tests.support.upstream import healthy, replies, streams
from tests.support.waiting import eventually

TO_THE_HEAD = "CONNECTING AWAITING_HEAD AWAITING_BODY"


def reachable_from(phase):
    found, new = set(), MOVES[phase]
    while new:
        found |= new
        new = set().union(*(MOVES[each] for each in new)) - found
    return found


def test_every_phase_lies_on_a_way_from_the_first_to_the_last():
    assert reachable_from(Phase.RECEIVING) == set(Phase) - {Phase.RECEIVING}
    assert [phase for phase in Phase if Phase.FINISHED not in reachable_from(phase)] == [
        Phase.FINISHED
    ]


def test_no_attempt_follows_the_clients_first_byte():
    assert reachable_from(Phase.FORWARDING) == {Phase.FINISHING, Phase.FINISHED}


def test_a_move_is_made_only_if_it_is_in_the_table():
    for old, new in product(Phase, Phase):
        timeline = Timeline(0.0)
        timeline.phase = old
        if new in MOVES[old]:
            timeline.enter(new, 1.0)
            assert (timeline.phase, timeline.entered[new]) == (new, 1.0)
        else:
            with pytest.raises(IllegalMove, match=f"from {old.name} to {new.name}"):
                timeline.enter(new, 1.0)
            assert timeline.phase is old


def test_waits_add_up_and_the_upload_ends_once():
    timeline = Timeline(0.0)
    for now, name in zip((1, 2, 4, 8, 16), ("ROUTING", "QUEUED") * 2 + ("ROUTING",), strict=True):
        timeline.enter(Phase[name], now)
    assert (timeline.queued_s, timeline.entered[Phase.ROUTING]) == (10, 1)


@pytest.fixture
def on_move(monkeypatch):
    """A list of functions, each called with every phase that a request enters."""
    observers, enter = [], Timeline.enter

    def observed(timeline, phase, now):
        enter(timeline, phase, now)
        for observer in observers:
            observer(phase, now)

    monkeypatch.setattr(Timeline, "enter", observed)
    return observers


@pytest.mark.parametrize(
    ("handlers", "way"),
    [
        ([healthy], f"{TO_THE_HEAD} FORWARDING FINISHING"),
        ([replies({}, 503)], f"{TO_THE_HEAD} HOLDING ROUTING"),
        (
            [replies({}, 503), healthy],
            f"{TO_THE_HEAD} HOLDING ROUTING {TO_THE_HEAD} FORWARDING FINISHING",
        ),
    ],
    ids=["served", "refused by the replica", "retried"],
)
async def test_the_record_has_the_times_of_the_moves(harness, on_move, handlers, way):
    in_turn, moves = iter(handlers), []
    upstreams = [await harness.upstream(lambda call: next(in_turn)(call)) for _ in handlers]
    gateway = await harness.gateway(*upstreams)
    on_move.append(lambda phase, now: moves.append((phase.name, now)))
    await gateway.send()
    record, last = await gateway.record(), dict(moves)
    assert " ".join(name for name, _ in moves) == f"ROUTING {way} FINISHED"
    for reported_ms, start, end in (
        (record.connect_ms, last["CONNECTING"], last["AWAITING_HEAD"]),
        (record.headers_ms, last["AWAITING_HEAD"], last["AWAITING_BODY"]),
        (record.total_ms - record.upload_ms, moves[0][1], last["FINISHED"]),
    ):
        assert reported_ms == pytest.approx((end - start) * 1000, abs=0.002)


async def half_an_error(call):
    await call.start(503)
    await call.send(b"{")
    await call.hang()


async def stuck_in(phase, harness):
    """A gateway with a request that comes to rest in `phase`, its upstream, and its client."""
    handler = {
        Phase.AWAITING_BODY: streams(then="hang"),
        Phase.HOLDING: half_an_error,
        Phase.FORWARDING: streams(token(), then="hang"),
        Phase.FINISHING: streams(token(), then="close"),
    }.get(phase, lambda call: call.hang())
    replica = upstream = await harness.upstream(handler)
    if phase is Phase.CONNECTING:  # with its backlog full, a listener leaves others unanswered
        listener = harness.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        harness.enter_context(socket.create_connection(listener.getsockname()))
        replica = f"http://127.0.0.1:{listener.getsockname()[1]}"
    pool = {"engine": "provider", "routing": {"max_concurrency": 1}}
    gateway = await harness.gateway(replica, pool=pool, timeouts={"connect": 60})
    body, ahead = chat_body(), None
    if phase is Phase.ROUTING:  # a large body waits for the one that is being read
        body["padding"] = "x" * 200_000
        await gateway.services.large_bodies._by_size[6].acquire()
    if phase is Phase.QUEUED:
        _, ahead = await gateway.open()
        await eventually(lambda: upstream.calls)
    return gateway, upstream, body, ahead


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("by", ["client", "gateway", "server"])
@pytest.mark.parametrize("phase", list(Phase)[:-1], ids=lambda phase: phase.name)
async def test_a_request_that_is_stopped_leaves_one_record_and_nothing_else(
    harness, on_move, caplog, phase, by
):
    gateway, upstream, body, ahead = await stuck_in(phase, harness)
    others, stopped_in = set(gateway.relay.exchanges), []

    def stop():
        (exchange,) = gateway.relay.exchanges - others
        stopped_in.append(exchange.timeline.phase)
        leave, cancel = writer.transport.abort, exchange._task.cancel
        {"client": leave, "gateway": gateway.relay.stop_all, "server": cancel}[by]()

    _, writer = await gateway.open(body, length=10_000 if phase is Phase.RECEIVING else None)
    if phase is Phase.FINISHING:  # it lasts for one turn of the loop
        later = asyncio.get_running_loop().call_soon
        on_move.append(lambda entered, _: entered is phase and later(stop))
    else:
        await eventually(lambda: any(e.timeline.phase is phase for e in gateway.relay.exchanges))
        stop()
    record = await gateway.record()
    if ahead:
        ahead.close()
    await gateway.assert_nothing_left()
    await eventually(lambda: not upstream.open)
    assert (stopped_in, len(gateway.records)) == ([phase], 1 + len(others))
    is_too_late = phase is Phase.FINISHING and by != "server"
    expected = "truncated" if is_too_late else "cancelled" if by == "client" else "shutdown"
    assert record.outcome == expected
    writer.close()
    if by == "server":
        caplog.clear()  # it logs its own cancellation as an error


async def test_a_request_that_is_refused_at_its_head_ends_at_once(harness, on_move):
    _, gateway = await harness.pair(streams(*chat_stream()))
    moves = []
    on_move.append(lambda phase, _: moves.append(phase))
    assert (await gateway.send(path="/sleep")).status == 404
    assert moves == [Phase.FINISHED]
