"""Each dialect's reader on one event or body, whole and as the excerpt of an oversized one."""

import json

from fuzz import canary, oracles, samples
from fuzz.case import Case
from tailgate.wire.dialect import Event
from tailgate.wire.json_values import Excerpt
from tailgate.wire.request import recognise


def seeds():
    shapes = {}
    for each in samples.exchanges():
        whole = b"".join(each.reads)
        for data in [d for _, d in oracles.sse_events(whole)] if each.is_stream else [whole]:
            shapes[each.route, samples.keys_in(data)] = Case(data[:4000], each.route)
    return shapes.values()


def check(case):
    (path,) = case.choose(samples.PATHS)
    for facts in _readings(path, case.data):
        oracles.assert_storable(facts)
    if (document := oracles.json_object(case.data)) is not None:
        marked = json.dumps(canary.planted(document)).encode()
        assert canary.TEXT not in repr(list(_readings(path, marked)))


def _readings(path, data):
    call = recognise("POST", path)
    for given in (data, Excerpt(data)):
        streamed, whole = call.dialect.reader(call.options), call.dialect.reader(call.options)
        assert type(streamed.read_event(given)) is Event
        whole.read_body(given)
        yield from map(oracles.facts_of, (streamed, whole))
