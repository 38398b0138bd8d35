"""What a response comes to with no shortcut: split by the standard, and every event parsed."""

from fuzz import oracles
from tailgate.wire.json_array import JsonArrayFramer
from tailgate.wire.reader import Event


def findings(reader, timer):
    return oracles.facts_of(reader), timer.chunks, timer.answer_chunks


def read_body(call, body):
    reader = call.dialect.reader(call.asked)
    reader.read_body(body)
    return oracles.facts_of(reader), 0, 0


def read_stream(call, stream, injected, is_sse=True):
    """The findings, the bytes less the usage that the client didn't ask for, and each event's."""
    reader = call.dialect.reader(call.asked)
    events = list(oracles.sse_events(stream)) if is_sse else JsonArrayFramer().feed(stream)
    rest = stream[sum(len(raw) for raw, _ in events) :]
    kinds = [reader.read_event(data) if data else Event.OTHER for _, data in events]
    removed = Event.USAGE_ONLY if injected else None
    kept = [raw for (raw, _), kind in zip(events, kinds, strict=True) if kind is not removed]
    if call.dialect.reads_unterminated_event:
        ended = oracles.sse_events(rest + b"\n\n") if is_sse else ()
        last = [data for _, data in ended] or [JsonArrayFramer().payload(rest)]
        kinds += [reader.read_event(data) for data in last if data]
    tokens = [kind for kind in kinds if kind >= Event.REASONING]
    found = oracles.facts_of(reader), len(tokens), sum(kind > Event.SUMMARY for kind in tokens)
    return found, b"".join(kept) + rest, [*(raw for raw, _ in events), rest]
