"""Replicas that replay a real vLLM's events at a set pace, and cost little whatever the load.

A request's first token comes after a fixed time. Its others come with the replica's steps, each of
which gives every stream a token. Its arguments are REPLICAS TTFT_MS TPOT_MS, and for TLS a PEM file
with a key and its certificate.
"""

import asyncio
import gc
import json
import random
import re
import ssl
import sys
import time
from functools import partial
from pathlib import Path

import httptools
import msgspec

from benchmarks.processes import HOST

_BYTES_PER_TOKEN = 4
MODEL = "smol"
_FOLDER = Path(__file__).parents[1] / "tests/captures/vllm"
_ANSWERS = ("stalled", "usage-no-flags", "multibyte", "reasoning", "queued")
_ID = re.compile(rb'(?:(?<="id":"chatcmpl-)|(?<="resp_)|(?<="msg_))[^"]*')
_SEED = re.compile(rb"Case (\d+):")  # in the prompt, since not every API has a field for it
_CREATED = re.compile(rb'(?<="created":)\d+')
_TEXT = re.compile(rb'(?<="delta":\{"content":)"(?:[^"\\]|\\.)*"')


def _load(name):
    return json.loads((_FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def _body(name):
    return "".join(text for _, text in _load(name)["reads"]).encode()


def _events(name):
    """As one stream's, with a blank for its ID."""
    body = _CREATED.sub(b"1798184221", _body(name).replace(b"%", b"%%"))
    return [_ID.sub(b"%(id)b", event) + b"\n\n" for event in body.split(b"\n\n")[:-1]]


def _with_blanks(text, blanks):
    for before, blank in blanks.items():
        text, found = re.subn(rb"(?<=%b)[\d.e+]+" % re.escape(before), blank, text)
        if found != 1:
            raise ValueError(f"the capture has {before} {found} times")
    return text


def _is_token(event):
    return _TEXT.search(event) and b'"finish_reason":null' in event


def _ending_like(name):
    """Each token as the last, for which vLLM has two forms."""
    (last,) = (event for event in _events(name) if b'"finish_reason":"length"' in event)
    before, after = _TEXT.split(last)
    return [before + _TEXT.search(token)[0] + after for token in TOKENS]


def _script(name, before_text):
    """A stream's events before its tokens, a token's, and those after. All have blanks."""
    events = _events(name)
    for pattern, blank in {
        rb'(?<=%b)"(?:[^"\\]|\\.)*"' % before_text: b"%(text)b",
        rb'"The capital of France is Paris\."': b"%(answer)b",
        rb'(?<="sequence_number":)\d+': b"%(number)d",
        rb'(?:(?<="input_tokens":)|(?<="prompt_tokens":))\d+': b"%(input)d",
        rb'(?:(?<="output_tokens":)|(?<="completion_tokens":))[1-9]\d*': b"%(output)d",
        rb'(?<="total_tokens":)\d+': b"%(total)d",
        rb'(?<="time_to_first_token_ms":)[\d.]+': b"%(ttft_ms)a",
        rb'(?<="generation_time_ms":)[\d.]+': b"%(decode_ms)a",
    }.items():
        events = [re.sub(pattern, blank, event) for event in events]
    first, *_, last = (at for at, event in enumerate(events) if b"%(text)b" in event)
    return events[:first], events[first], events[last + 1 :]


HEAD = b"HTTP/1.1 200 OK\r\n%b\r\n" % b"".join(
    f"{name}: {'%(id)b' if name == 'x-request-id' else value}\r\n".encode()
    for name, value in _load("chat-stream-usage")["headers"]
)
ROLE, *_, _USAGE, DONE = _events("chat-stream-usage")
TOKENS = [
    event for name in _ANSWERS for event in _events(f"chat-stream-{name}") if _is_token(event)
]
TEXTS = [json.loads(_TEXT.search(token)[0]) for token in TOKENS]
_QUOTED_TEXTS = [_TEXT.search(token)[0].replace(b"%%", b"%") for token in TOKENS]
LAST = _ending_like("chat-request-id")
LAST_BEFORE_USAGE = _ending_like("chat-stream-usage-no-flags")
USAGE = _with_blanks(
    _USAGE,
    {
        b'"prompt_tokens":': b"%(input)d",
        b'"total_tokens":': b"%(total)d",
        b'"completion_tokens":': b"%(output)d",
        b'"cached_tokens":': b"%(cached)d",
        b'"time_to_first_token_ms":': b"%(ttft_ms)a",
        b'"generation_time_ms":': b"%(decode_ms)a",
    },
)
TOOL_CALL = _script("chat-stream-tool-call", b'"arguments":')
ANTHROPIC = _script("messages-stream", b'"text_delta","text":')
RESPONSES = _script("responses-stream", b'"delta":')
MODELS = _body("models")
VERSION = json.dumps({"version": _load("models")["version"]}).encode()
_LABELS = b'{engine="0",model_name="smol"} '
METRICS = _with_blanks(
    (_FOLDER / "metrics-idle.txt").read_bytes().replace(b"%", b"%%"),
    {
        b"\nprocess_start_time_seconds ": b"%(started)a",
        b"vllm:num_requests_running" + _LABELS: b"%(running)d.0",
        b"vllm:generation_tokens_total" + _LABELS: b"%(generated)d.0",
        b"vllm:prefix_cache_queries_total" + _LABELS: b"%(input)d.0",
        b"vllm:prefix_cache_hits_total" + _LABELS: b"%(cached)d.0",
    },
)


def answer(seed, tokens):
    """The text of the stream that a request with this seed gets."""
    return "".join(TEXTS[(seed + position) % len(TEXTS)] for position in range(tokens))


class Request(msgspec.Struct):
    messages: list[msgspec.Raw] = []
    input: list[msgspec.Raw] = []
    max_tokens: int = 0
    max_output_tokens: int = 0
    tools: list[msgspec.Raw] | None = None
    stream_options: dict | None = None


class Replica:
    def __init__(self, ttft_s, step_s, phase_s):
        self.ttft_s = ttft_s
        self.decoding = {}  # an ordered set
        self.figures = dict.fromkeys((b"running", b"generated", b"input", b"cached"), 0)
        self.figures[b"started"] = time.time() - 3600
        self._step_s, self._phase_s = step_s, phase_s
        self._openings = set()
        self._is_stepping = False

    def cached_tokens(self, messages):
        """A first message that it has seen before is a hit."""
        opening = hash(bytes(messages[0]))
        is_known = opening in self._openings
        self._openings.add(opening)
        return is_known * len(messages[0]) // _BYTES_PER_TOKEN

    def join_steps(self, stream):
        self.decoding[stream] = None
        if not self._is_stepping:
            self._plan_step()

    def _plan_step(self):
        self._is_stepping = True
        loop = asyncio.get_running_loop()
        loop.call_later((self._phase_s - loop.time()) % self._step_s, self._step)

    def _step(self):
        for stream in list(self.decoding):
            stream.send_token()
        self._is_stepping = False
        if self.decoding:
            self._plan_step()


class Stream:
    """A chat's text, or the events of another `script`."""

    def __init__(self, replica, transport, request_id, body, script=None):
        request = msgspec.json.decode(body, type=Request)
        messages = request.messages or request.input
        self._replica, self._write = replica, transport.write
        self._script = TOOL_CALL if request.tools else script
        self._arrived_at = time.monotonic()
        self._seed = self._position = int(_SEED.search(body)[1])
        self._left = request.max_tokens or request.max_output_tokens
        self._wants_usage = (request.stream_options or {}).get("include_usage")
        prompt_tokens = sum(map(len, messages)) // _BYTES_PER_TOKEN
        self._blanks = {
            b"id": request_id or b"%016x" % random.getrandbits(64),
            b"number": 0,
            b"input": prompt_tokens,
            b"output": self._left,
            b"total": prompt_tokens + self._left,
            b"cached": replica.cached_tokens(messages),
        }
        replica.figures[b"running"] += 1
        for name in (b"input", b"cached"):
            replica.figures[name] += self._blanks[name]
        self._write(HEAD % self._blanks)
        self._prefill = asyncio.get_running_loop().call_later(replica.ttft_s, self._begin)

    def _begin(self):
        self._began_at = time.monotonic()
        self._replica.join_steps(self)
        for event in self._script[0] if self._script else [ROLE]:
            self._write(self._chunk(event))
        self.send_token()

    def send_token(self):
        token = self._position % len(TOKENS)
        self._position += 1
        self._replica.figures[b"generated"] += 1
        self._blanks[b"text"] = _QUOTED_TEXTS[token]
        if self._left > 1:
            self._left -= 1
            self._write(self._chunk(self._script[1] if self._script else TOKENS[token]))
            return
        self._blanks[b"ttft_ms"] = (self._began_at - self._arrived_at) * 1000
        self._blanks[b"decode_ms"] = (time.monotonic() - self._began_at) * 1000
        *alone, closing, last = self._last_events(token)
        for event in alone:
            self._write(self._chunk(event))
        self._write(self._chunk(closing) + self._chunk(last) + b"0\r\n\r\n")
        self.end()

    def _last_events(self, token):
        if not self._script:
            events = [LAST_BEFORE_USAGE[token], USAGE] if self._wants_usage else [LAST[token]]
            return [*events, DONE]
        self._blanks[b"answer"] = msgspec.json.encode(answer(self._seed, self._blanks[b"output"]))
        _, event, ending = self._script
        return [
            event,
            *(each for each in ending if self._wants_usage or b'"choices":[]' not in each),
        ]

    def end(self):
        if self._left:
            self._left = 0
            self._prefill.cancel()
            self._replica.decoding.pop(self, None)
            self._replica.figures[b"running"] -= 1

    def _chunk(self, template):
        event = template % self._blanks
        self._blanks[b"number"] += 1
        return b"%x\r\n%b\r\n" % (len(event), event)


class Server(asyncio.Protocol):
    def __init__(self, replica):
        self._replica = replica
        self._parser = httptools.HttpRequestParser(self)
        self._stream = None

    def connection_made(self, transport):
        self._transport = transport

    def connection_lost(self, error):
        if self._stream:
            self._stream.end()

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_begin(self):
        self._path, self._request_id, self._body = b"", None, bytearray()

    def on_url(self, piece):
        self._path += piece

    def on_header(self, name, value):
        if name.lower() == b"x-request-id":
            self._request_id = value

    def on_body(self, piece):
        self._body += piece

    def on_message_complete(self):
        match self._path:
            case b"/v1/chat/completions":
                self._begin()
            case b"/v1/messages":
                self._begin(ANTHROPIC)
            case b"/v1/responses":
                self._begin(RESPONSES)
            case b"/metrics":
                self._answer(METRICS % self._replica.figures, kind=b"text/plain")
            case b"/v1/models":
                self._answer(MODELS)
            case b"/version":
                self._answer(VERSION)
            case b"/health":
                self._answer(b"")
            case _:
                self._answer(b'{"detail":"Not Found"}', b"404 Not Found")

    def _begin(self, script=None):
        self._stream = Stream(self._replica, self._transport, self._request_id, self._body, script)

    def _answer(self, body, status=b"200 OK", kind=b"application/json"):
        head = b"HTTP/1.1 %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
        self._transport.write(head % (status, kind, len(body)) + body)


async def serve(replicas, ttft_ms, tpot_ms, pem=None):
    loop, step_s, tls = asyncio.get_running_loop(), tpot_ms / 1000, None
    if pem:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(pem)
    for number in range(int(replicas)):
        replica = Replica(ttft_ms / 1000, step_s, phase_s=step_s * number / replicas)
        server = await loop.create_server(partial(Server, replica), HOST, 0, backlog=4096, ssl=tls)
        print("port", server.sockets[0].getsockname()[1], flush=True)
    gc.freeze()
    await asyncio.Future()


if __name__ == "__main__":
    # Not uvloop, which would join the writes that the captures show apart.
    asyncio.run(serve(*map(float, sys.argv[1:4]), *sys.argv[4:]))
