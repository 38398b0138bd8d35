"""What `Call.read_body` does, for a large body, in steps of a millisecond or so."""

import re

from msgspec import Raw

from tailgate.wire.call import Call
from tailgate.wire.completions import COMPLETIONS
from tailgate.wire.outline import Steps, Unbalanced, is_one_member, runs_of, trimmed
from tailgate.wire.request import (
    LONGEST_FORM_MODEL,
    MOST_FIELDS,
    Fields,
    count_images,
    is_form,
    model_in_form,
    split_fields,
)
from tailgate.wire.values import count, load

MOST_CONTAINERS = 2048  # arrays and objects in what is decoded in one step
MOST_COMMAS = 16 * 1024
LARGEST_LIGHT = 512 * 1024
_LARGEST_PLAIN_SETTING = 16 * 1024
_WINDOW = 256 * 1024
_BOM = b"\xef\xbb\xbf"
_KEY = re.compile(rb'("(?:[^"\\]|\\.){0,1024}")\s{0,1024}:')
_SEVERAL_PROMPTS = re.compile(rb'\[\s{0,4096}["\[]')
_NOT_COUNTED = bytes(set(range(256)) - set(b"[{,"))
_TOO_HEAVY = Raw(b'{"type":"large"}')  # it is there, and says nothing more


def is_light(value: memoryview) -> bool:
    """Whether decoding it is sure to be one short step."""
    if len(value) <= MOST_CONTAINERS:
        return True
    if len(value) > LARGEST_LIGHT:
        return False
    marks = bytes(value).translate(None, _NOT_COUNTED)
    commas = marks.count(b",")
    return commas <= MOST_COMMAS and len(marks) - commas <= MOST_CONTAINERS


def read_large_body(call: Call, body: bytes) -> Steps[None]:
    if is_form(body):
        for at in range(0, len(body), _WINDOW):
            end = at + _WINDOW + LONGEST_FORM_MODEL
            call.asked.model = call.asked.model or model_in_form(body[at:end])
            yield
    fields = yield from _fields(body)
    if fields is None:
        return
    switches = dict(fields)
    for name, raw in fields.items():
        if len(raw) > _LARGEST_PLAIN_SETTING and not _is_quickly_read(name, raw):
            switches[name] = _TOO_HEAVY
        yield
    call.read_fields(switches)
    call.fields = fields
    if call.dialect is None:
        return
    if call.dialect is COMPLETIONS and switches.get("prompt") is _TOO_HEAVY:
        prompts = yield from _count_prompts(memoryview(fields["prompt"]))
        call.asked.choices = count((call.asked.choices or 1) * prompts)
    images = 0
    for at in range(0, len(body), _WINDOW):
        yield
        end = at + _WINDOW  # one that spans it is counted here, and no other past it
        images += count_images(body[at : end + 256]) - count_images(body[end : end + 256])
    call.asked.images = images


def _is_quickly_read(name: str, raw: Raw) -> bool:
    """The prompt's own fields are only looked at, so they need no check."""
    return name in ("messages", "input", "contents") or is_light(memoryview(raw))


def _fields(body: bytes) -> Steps[Fields | None]:
    whole = trimmed(memoryview(body)[len(_BOM) * body.startswith(_BOM) :])
    if bytes(whole[:1]) != b"{":
        return None
    if len(body) <= LARGEST_LIGHT and body.count(b":") <= MOST_COMMAS:  # so it has few fields
        yield
        if (fields := split_fields(body, lenient=False)) is not None:
            return fields
    fields = {}
    try:
        for run in runs_of(whole):
            if run is not None:
                found = (
                    _one_field(run) if is_one_member(run) else split_fields(b"{%b}" % bytes(run))
                )
                if found is None or len(fields := fields | found) > MOST_FIELDS:
                    return None
            yield
    except Unbalanced:
        return None
    return fields


def _one_field(member: memoryview) -> Fields | None:
    member = trimmed(member)
    if (key := _KEY.match(member)) is None or type(name := load(key[1])) is not str:
        return None
    return {name: Raw(trimmed(member[key.end() :]))}


def _count_prompts(prompt: memoryview) -> Steps[int]:
    if not _SEVERAL_PROMPTS.match(prompt):
        return 1
    prompts = 0
    try:
        for run in runs_of(prompt):
            if run is not None:
                prompts += 1 if is_one_member(run) else len(load(b"[%b]" % bytes(run)) or ())
            yield
    except Unbalanced:
        return 1
    return prompts
