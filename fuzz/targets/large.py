"""The reader of large bodies, with its windows shrunk, against the one that reads at once."""

import json

import msgspec

from fuzz import oracles, samples
from fuzz.case import Case
from fuzz.targets import request
from tailgate.wire import large_json
from tests.support.large_bodies import at_once, everything_is_large, in_steps

_LONGEST_KEY = 1024 // 12  # if all of it is escaped. A longer one may leave a large body unread


def seeds():
    return [Case(seed.data, seed.variant, number) for number, seed in enumerate(request.seeds())]


def check(case):
    (path,), body = case.choose(samples.PATHS), case.data
    with everything_is_large(window=4 + case.cutting % 64):
        stepwise = in_steps(body, path)  # whatever the bytes are, this must not raise
        try:
            msgspec.json.decode(body)
        except (ValueError, RecursionError):
            return
        if not (document := oracles.json_object(body)):
            return
        runs = [run for run in large_json.runs_of(memoryview(body.strip())) if run is not None]
    members = [pair for run in runs for pair in json.loads(b"{%b}" % run).items()]
    assert dict(members) == document
    if max(map(len, document)) <= _LONGEST_KEY:
        assert stepwise == at_once(body, path)
