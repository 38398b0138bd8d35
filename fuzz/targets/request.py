"""A request's switches, its prompt, and the one change that is made to its body."""

import json
from dataclasses import asdict

import msgspec

from fuzz import canary, oracles, samples
from fuzz.case import Case
from tailgate.wire.prompt import prompt_parts
from tailgate.wire.request import read_cache_request, recognise, with_usage

_FORM = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--'


class _Tools(msgspec.Struct):
    tools: list[dict] | None = None
    functions: list[dict] | None = None


def seeds():
    yield Case(_FORM)
    yield from sorted({Case(each.request, each.route) for each in samples.exchanges()})


def check(case):
    (path,), body = case.choose(samples.PATHS), case.data
    call, parts = _read(path, body)
    oracles.assert_storable(asdict(call.options))
    assert len(dict(parts)) == len(parts) and all(any(items) for _, items in parts)
    if (document := oracles.json_object(body)) is None:
        return
    assert call.fields is not None and call.fields.keys() == document.keys()
    _check_injection(call, body, document)
    _check_layout(path, body, call, parts)
    marked, _ = _read(path, json.dumps(canary.planted(document)).encode())
    assert canary.TEXT not in repr(marked.options)


def _read(path, body):
    call = recognise("POST", path)
    call.read_body(body)
    if call.fields is None:
        return call, []
    read_cache_request(call.dialect.name, call.fields)
    return call, prompt_parts(call.dialect.name, call.fields)


def _check_injection(call, body, document):
    """The engine must read the same request, but for `include_usage`."""
    wanted = call.dialect.usage_on_request and document.get("stream") is True
    if (sent := with_usage(call, body)) is None:
        assert not wanted or "stream_options" in document
        return
    options = document.get("stream_options")
    options = {} if options is None else options
    assert wanted and not options.get("include_usage")
    expected = document | {"stream_options": options | {"include_usage": True}}
    assert json.dumps(oracles.json_object(sent)) == json.dumps(expected)


def _check_layout(path, body, call, parts):
    try:
        msgspec.convert(msgspec.json.decode(body), _Tools)
    except (ValueError, RecursionError):
        return  # what isn't strict JSON, or a list of tools, is taken as it stands
    spaced, spaced_parts = _read(path, msgspec.json.format(body, indent=1))
    assert (spaced.options, spaced_parts) == (call.options, parts)
