"""What a client received, set against its plan byte for byte."""

import json
import re
from dataclasses import dataclass, field

from benchmarks.soak.plans import Kind
from benchmarks.soak.replica import WRONG_REQUEST

_ERROR_EVENT = re.compile(rb"(?:event: error\n)?data: (\{[^\n]*\})\n\n")


@dataclass
class Received:
    """`end` is `complete` or `cut`, as HTTP has it, or `left`, `unended` or `garbled`."""

    end: str | None = None
    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)


@dataclass(slots=True)
class Seen:
    """`saw` is `whole`, `replica_error`, `gateway_error`, `broken`, `left` or `unended`.

    Two more are always a failure: `wrong_bytes`, and `hidden_break`.
    """

    marker: str
    kind: Kind
    began: float  # Unix time
    ended: float
    saw: str
    code: str | None = None  # in the gateway's own error
    status: int | None = None
    replica: str | None = None
    finished: bool = False  # the whole answer had arrived


def seen(plan, received, began, ended):
    saw, code = _judge(plan, received)
    replica = received.headers.get(b"x-tailgate-replica")
    name = replica and replica.decode()
    finished = received.status == 200 and _has_finish(plan, received.body)
    return Seen(plan.marker, plan.kind, began, ended, saw, code, received.status, name, finished)


def _judge(plan, received):
    end, status, body = received.end, received.status, bytes(received.body)
    if end == "garbled" or status == WRONG_REQUEST:
        return "wrong_bytes", None
    if status is None:
        return ("broken" if end == "cut" else end), None
    if received.headers.get(b"x-request-id") != plan.marker.encode():
        return "wrong_bytes", None
    expected = b"".join(plan.expected)
    if status == plan.kind.status and expected.startswith(body):
        if end != "complete":
            return ("broken" if end == "cut" else end), None
        if plan.kind.sees == "replica_error" and body == expected:
            return "replica_error", None
        at_an_edge = not _after_whole_events(plan, body)
        return ("whole" if at_an_edge and _has_finish(plan, body) else "hidden_break"), None
    if status != 200:
        code = _own_error(plan, body)
        return ("gateway_error" if code and end == "complete" else "wrong_bytes"), code
    event = _ERROR_EVENT.fullmatch(_after_whole_events(plan, body))
    if not (code := event and _own_error(plan, event[1])):
        return "wrong_bytes", None
    return {"complete": "hidden_break", "cut": "broken"}.get(end, end), code


def _after_whole_events(plan, body):
    offset = 0
    for part in plan.expected:
        for event in re.split(rb"(?<=\n\n)", part):
            if not body.startswith(event, offset):
                return body[offset:]
            offset += len(event)
    return body[offset:]


def _has_finish(plan, body):
    if plan.kind.replica not in ("answers", "hangs_after_finish"):
        return False
    parts = plan.expected[:-1] if plan.kind.stream else plan.expected
    return len(body) >= sum(map(len, parts))


def _own_error(plan, text):
    """The code, if it is the gateway's error for this very request."""
    try:
        error = json.loads(text)["error"]
        is_ours = error["message"].endswith(f"(request {plan.marker})")
        return (error.get("reason") or error["code"]) if is_ours else None
    except (ValueError, LookupError, TypeError):
        return None
