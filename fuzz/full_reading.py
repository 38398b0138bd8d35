"""What a response comes to with no shortcut: split by the standard, and every event parsed."""

from fuzz import oracles
from tailgate.wire.dialect import Event
from tailgate.wire.framing import JsonArrayFramer
from tailgate.wire.request import with_moved_fields


def findings(reader, timer):
    return oracles.facts_of(reader), timer.chunks, timer.answer_chunks


def read_body(call, body):
    reader = call.dialect.reader(call.options)
    reader.read_body(body)
    return oracles.facts_of(reader), 0, 0


def read_stream(call, stream, injected, is_sse=True):
    """The findings, the bytes less the usage that the client didn't ask for, and each event's."""
    reader = call.dialect.reader(call.options)
    events = list(oracles.sse_events(stream)) if is_sse else JsonArrayFramer().feed(stream)
    rest = stream[sum(len(raw) for raw, _ in events) :]
    kinds, kept, finish = [], [], None
    for raw, data in events:
        kinds.append(reader.read_event(data) if data else Event.OTHER)
        if injected and kinds[-1] is Event.USAGE_ONLY:
            if finish:
                at, before = finish
                kept[at] = kept[at].replace(before, with_moved_fields(before, data), 1)
            finish = None
            continue
        if not raw.isspace():
            is_finish = data and reader.finished and not (reader.terminal or reader.failed)
            finish = (len(kept), data) if is_finish else None
        kept.append(raw)
    if call.dialect.reads_unterminated_event:
        ended = oracles.sse_events(rest + b"\n\n") if is_sse else ()
        last = [data for _, data in ended] or [JsonArrayFramer().payload(rest)]
        kinds += [reader.read_event(data) for data in last if data]
    tokens = [kind for kind in kinds if kind >= Event.REASONING]
    found = oracles.facts_of(reader), len(tokens), sum(kind > Event.SUMMARY for kind in tokens)
    return found, b"".join(kept) + rest, [*(raw for raw, _ in events), rest]
