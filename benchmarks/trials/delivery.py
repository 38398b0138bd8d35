"""When an engine's tokens reach the gateway, and what its timing code makes of them."""

from bisect import bisect_left, bisect_right
from random import Random

from tailgate.gateway.timing import StreamTimer
from tailgate.wire.dialect import Event

STALL_S = 2.0  # the default of timeouts.stall
_SOCKET_TOKENS = 10  # what fits in the buffers before a slow client holds the gateway up


class Loop:
    """The gateway's event loop: it does nothing while it is blocked."""

    def __init__(self, world):
        blocks = list(world.loop_blocks)
        rng, at = Random(world.seed), 0.0
        while world.noise_s and (at := at + rng.expovariate(0.05 / world.noise_s)) < world.period_s:
            blocks.append((at, at + world.noise_s * rng.expovariate(1)))
        self._starts, self._ends = [], []
        for start, end in sorted(blocks):
            if not self._ends or start > self._ends[-1]:
                self._starts.append(start)
                self._ends.append(end)

    def free_at(self, moment):
        position = bisect_right(self._starts, moment) - 1
        return max(moment, self._ends[position]) if position >= 0 else moment

    def worst_lag(self, start, end):
        inside = range(bisect_left(self._ends, start), bisect_right(self._starts, end))
        return max((self._ends[n] - self._starts[n] for n in inside), default=0.0)


def _events(call, times):
    """(when, kind) for each event that carries a token."""
    shown = call.output_tokens - call.tool_tokens
    paused_from = call.output_tokens // 2
    for number in range(call.reasoning if call.hides_reasoning else 0, shown):
        sent = min(len(times), (number // call.buffer + 1) * call.buffer) - 1
        pause = call.pause_s if number >= paused_from else 0.0
        yield times[sent] + pause, Event.REASONING if number < call.reasoning else Event.TEXT
    if call.tool_tokens:
        yield times[-1] + call.pause_s, Event.TOOL_CALL


def deliver(call, times, loop):
    """The timer, the end of the stream, and the seconds that the client held it up."""
    timer, now, blocked, client_at = StreamTimer(STALL_S), 0.0, 0.0, 0.0
    for due, kind in _events(call, times):
        now = max(now, loop.free_at(due))
        if call.read_s:
            client_at = max(client_at, now) + call.read_s
            wait = max(0.0, client_at - _SOCKET_TOKENS * call.read_s - now)
            now, blocked = now + wait, blocked + wait
        timer.token(kind, now, blocked)
    timer.end_of_output(now, blocked)
    return timer, now, blocked
