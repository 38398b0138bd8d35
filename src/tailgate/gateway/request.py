"""A request as the client sent it: its route, its labels and its body.

`Upload` receives the body within the limits, and undoes its encoding. `LargeBodies` reads a large
one a millisecond at a time, so that open streams go on meanwhile.
"""

import asyncio
import io
import re
import time
from collections import defaultdict
from datetime import UTC, datetime
from enum import Enum
from fnmatch import fnmatchcase
from time import monotonic
from urllib.parse import quote, unquote

import msgspec
from starlette.types import Scope

from tailgate.config import Limits, PoolSettings, Timeouts
from tailgate.gateway.client import Client
from tailgate.gateway.headers import Identities, Pseudonyms
from tailgate.gateway.phases import Phase, Timeline
from tailgate.gateway.timing import TURNS_TO_READ, timeout
from tailgate.net.transport import Headers
from tailgate.prefix.fingerprints import Fingerprinter, Fingerprints
from tailgate.record import LONGEST_LABEL, Reason
from tailgate.wire.framing import Decoder, InflateError, decoder_to_utf8, decoders_for
from tailgate.wire.json_values import Json
from tailgate.wire.large_json import Steps, large_prompt_parts, read_large_body
from tailgate.wire.prompt import Part
from tailgate.wire.request import Call, recognise

LARGE_BODY_BYTES = 128 * 1024
SMALL_BODY_BYTES = 256 * 1024
SLOWEST_BYTES_PER_S = 1024
TRY_AGAIN: Headers = [(b"retry-after", b"1")]

_KEPT_FOR_SMALL_BODIES = 1 / 16  # of limits.buffered, so that a few large ones can't shut all out
_WORK_PER_TURN_S = 0.001
_BITS_PER_SIZE_CLASS = 3  # each class of large bodies is eight times the size of the one below
_MOST_RETRY_DIGITS = 5
_MODEL_IN_PATH = re.compile(rb"(/models/|/deployments/)[^/:]+")
_FRAMING = (b"expect", b"upgrade")  # they decide whether a refusal ends the connection
# These describe the bytes as they came.
_OF_ENCODED_BODY = (
    b"content-encoding",
    b"content-md5",
    b"content-digest",
    b"repr-digest",
    b"digest",
)

_NAME = r"[^/]+"
_OPENAI = r"(/openai|/v1beta/openai)?(/v1)?"
_GOOGLE = rf"/v1(alpha|beta1?)?(/projects/{_NAME}/locations/{_NAME})?"
_INFERENCE = re.compile(
    "|".join(
        (
            rf"({_OPENAI}|/openai/deployments/{_NAME}|{_GOOGLE}/endpoints/{_NAME})"
            r"/(chat/completions|completions|embeddings|responses(/input_tokens|/compact)?"
            r"|audio/(speech|transcriptions|translations)|images/(generations|edits|variations)"
            r"|moderations|decisions)",
            r"(/anthropic)?/v1/messages(/count_tokens)?",
            rf"{_GOOGLE}(/publishers/{_NAME})?/(models|tunedModels|endpoints)/[^/:]+"
            r":(generateContent|streamGenerateContent|rawPredict|streamRawPredict|predict"
            r"|countTokens|embedContent|batchEmbedContents)",
            r"(/v1|/v2)?/(rerank|score|classify|pooling|tokenize|detokenize)",
            r"/v2/embed|/cohere/v2/chat|/generative_scoring",
        )
    )
)
# A short cut: the pattern above matches these too, but takes several times as long.
_USUAL = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
_MODEL_LIST = re.compile(rf"({_OPENAI}|{_GOOGLE})/models(/.+)?")
_REST_OF_API = re.compile(
    r"(/openai|/anthropic|/upload)?/(v1|v1beta)/(assistants|audio|batches|cachedContents"
    r"|chat/completions|containers|conversations|evals|files|fine_tuning|images|messages|responses"
    r"|skills|threads|uploads|vector_stores|videos)(/.*)?|/version"
)
# The words that vLLM, SGLang and llama.cpp name their control routes with. Words, and not whole
# paths, because each release adds routes of the same families.
_CONTROL_WORDS = (
    "sleep|wake|pause|resume|continue|abort|shutdown|freeze|slow|switch|scale|fault_tolerance",
    "reset|flush|clear|release|hicache|slots|corpus|corpora",  # caches, and the prompts in them
    "weights?|lora|adapters?|unload|remote_instance",
    "rpc|set|configure|profile|dump|dumper|expert|tools|proxy",
    "server_info",  # it can show the engine's keys and environment
)
_CONTROL = re.compile(rf"[/_-]({'|'.join(_CONTROL_WORDS)})(?![a-z])")
_CONTROL_UNLESS_READ = re.compile(r"/(props|models)(?![a-z])")
# Servers disagree on what these mean, so the path that was checked might not be the one served.
_AMBIGUOUS = re.compile(r"(^|/)\.\.?(;[^/]*)?(/|$)|[\\?#\x00-\x1f]")
# One would make a tunnel of the connection, and the other can echo the pool's key.
NEVER_FORWARDED = ("CONNECT", "TRACE")

Fingerprinted = tuple[list[Part], Fingerprints]


class Refusal(Exception):
    """tailgate turns the request down."""

    def __init__(
        self,
        reason: Reason,
        message: str,
        headers: Headers | None = None,
        details: Json | None = None,
    ) -> None:
        assert reason.status is not None
        self.reason = reason
        self.status = reason.status
        self.message = message
        self.headers = headers or []
        self.details = details


class ClientLeft(Exception):
    """The client hung up before its request had arrived whole."""


class Route(Enum):
    """What a path is for. Paths are listed, so an engine's new control route stays shut."""

    INFERENCE = "inference"
    MODEL_LIST = "model_list"
    REST_OF_API = "rest_of_api"
    CONTROL = "control"
    UNKNOWN = "unknown"
    AMBIGUOUS = "ambiguous"


def classify(method: str, path: str) -> Route:
    """`path` has its percent escapes decoded."""
    if method == "POST" and path in _USUAL:
        return Route.INFERENCE
    if _AMBIGUOUS.search(path) or not path.startswith("/"):
        return Route.AMBIGUOUS
    path = path.removesuffix("/")
    if method in ("POST", "OPTIONS") and _INFERENCE.fullmatch(path):
        return Route.INFERENCE
    if method in ("GET", "HEAD", "OPTIONS") and _MODEL_LIST.fullmatch(path):
        return Route.MODEL_LIST
    if method in NEVER_FORWARDED:
        return Route.AMBIGUOUS
    if _REST_OF_API.fullmatch(path):
        return Route.REST_OF_API
    path, reads = path.lower(), method in ("GET", "HEAD", "OPTIONS")
    controls = _CONTROL.search(path) or (not reads and _CONTROL_UNLESS_READ.search(path))
    return Route.CONTROL if controls else Route.UNKNOWN


def forwards(pool: PoolSettings, route: Route, path: str) -> bool:
    """A pool under `observe` stands in for a Service, so it shuts only known control routes."""
    if route is Route.INFERENCE or route is Route.MODEL_LIST:
        return True
    passes = route is Route.REST_OF_API or (route is Route.UNKNOWN and pool.observe)
    if passes and not pool.key_source:
        return True
    return route is not Route.AMBIGUOUS and is_listed(pool, path)


def is_listed(pool: PoolSettings, path: str) -> bool:
    return any(fnmatchcase(path, glob) for glob in pool.routes)


class ClientRequest:
    is_large = False  # then `read_large_body` must follow `take_body` and `rename_model`
    from_operator = False  # it came with the admin token
    fingerprinted: Fingerprinted | None = None

    def __init__(
        self, scope: Scope, timeline: Timeline, identities: Identities, pseudonyms: Pseudonyms
    ) -> None:
        self.timeline = timeline
        self.waited_s = monotonic() - timeline.came_at  # in the kernel, and for its turn here
        self.started_at = datetime.fromtimestamp(time.time() - self.waited_s, UTC)
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.raw_path: bytes = scope["raw_path"]
        self.query: bytes = scope["query_string"]
        self.header_list: Headers = scope["headers"]
        self.headers: dict[bytes, bytes] = dict(self.header_list)
        self.peer: str | None = scope["client"][0] if scope.get("client") else None
        self.identity = identities.assign(self.headers)
        self.route = classify(self.method, self.path)
        self.call = recognise(self.method, self.path, b"anthropic-version" in self.headers)
        self.app = self.label(b"x-tailgate-app")
        self.session = pseudonyms.of(self.label(b"x-session-id"))
        told = self.headers.get(b"x-tailgate-class", b"")
        self.request_class = "batch" if told.lower() == b"batch" else "interactive"
        self.body = b""
        self.body_bytes: int | None = None

    def take_body(self, body: bytes, last_bytes_at: float) -> None:
        # While we weren't reading, the client couldn't send more. So that time is ours.
        uploaded_at = max(self.timeline.came_at, last_bytes_at - self.waited_s)
        self.timeline.enter(Phase.ROUTING, uploaded_at)
        self.body, self.body_bytes = body, len(body)
        if self.body_bytes > LARGE_BODY_BYTES:
            self.is_large = True
        else:
            self.call.read_body(body)

    async def read_large_body(self, reader: "LargeBodies") -> None:
        self.fingerprinted = await reader.read(self.call, self.body)

    def rename_model(self, model: str) -> None:
        """Renames it wherever the client named it: in the path, the body or both."""
        name = quote(model, safe="@").encode()
        self.raw_path = _MODEL_IN_PATH.sub(lambda found: found[1] + name, self.raw_path, count=1)
        self.path = unquote(self.raw_path)
        fields = self.call.fields
        if fields is not None and "model" in fields:
            self.body = msgspec.json.encode({**fields, "model": model})
        self.call = recognise(self.method, self.path)
        if not self.is_large:
            self.call.read_body(self.body)

    def forget_labels(self, identities: Identities) -> None:
        """Keeps a refused caller's text out of records, metrics, spans and the log."""
        self.headers = {name: self.headers[name] for name in _FRAMING if name in self.headers}
        self.identity = identities.assign({})
        self.app = self.session = self.call.options.model = None
        self.request_class = "interactive"

    def drop_body(self) -> None:
        self.body, self.call.fields = b"", None

    def label(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        if not value:
            return None
        try:
            return value.decode()[:LONGEST_LABEL]
        except UnicodeDecodeError:
            return value.decode("latin-1")[:LONGEST_LABEL]

    @property
    def is_scrape(self) -> bool:
        return self.path == "/metrics" and self.method == "GET"

    @property
    def source(self) -> str:
        """Test traffic is left out of the SLOs, so only an operator's word is taken for it."""
        told = self.headers.get(b"x-tailgate-source", b"").lower()
        return told.decode() if self.from_operator and told in (b"load", b"warmup") else "gateway"

    @property
    def client_retry(self) -> int | None:
        count = self.headers.get(b"x-stainless-retry-count", b"")
        return int(count) if count.isdigit() and len(count) <= _MOST_RETRY_DIGITS else None


class BodyMemory:
    """The bytes of all request bodies that are being held."""

    def __init__(self) -> None:
        self.used = 0
        self.decoding = asyncio.Lock()  # one body gets a step in each turn of the loop


class Upload:
    def __init__(self, memory: BodyMemory, limits: Limits) -> None:
        self._memory = memory
        self._limits = limits
        self._held = 0

    async def read(self, client: Client, declared: bytes | None, timeouts: Timeouts) -> bytes:
        """It must keep coming at `SLOWEST_BYTES_PER_S`, with `timeouts.client` to spare."""
        if client.has_whole_request:
            return (await self._next_piece(client))[0]
        if declared is not None:
            self._check_size(int(declared))
        body = io.BytesIO()  # grows in place: a join would copy it all in one turn
        now = monotonic()
        due, deadline = now + timeouts.client, now + timeouts.response
        while True:
            try:
                async with timeout(min(due, deadline) - now, TURNS_TO_READ):
                    piece, more = await self._next_piece(client)
            except TimeoutError:
                key = "client" if due < deadline else "response"
                why = f"the request body did not arrive within timeouts.{key}"
                raise Refusal(Reason.UPLOAD_TIMEOUT, why) from None
            body.write(piece)
            if not more:
                return body.getvalue()
            now = monotonic()
            due = min(now + timeouts.client, due + len(piece) / SLOWEST_BYTES_PER_S)

    async def _next_piece(self, client: Client) -> tuple[bytes, bool]:
        """The body's next piece, and whether more follow."""
        message = await client.receive()
        if message["type"] != "http.request":
            raise ClientLeft
        piece: bytes = message.get("body", b"")
        self._take(len(piece), self._held + len(piece))
        return piece, message.get("more_body", False)

    async def decode(self, body: bytes, request: ClientRequest) -> bytes:
        """An inference call's body as plain UTF-8, with its headers changed to match.

        It goes upstream in that form, since vLLM takes no compressed body. One that can't be
        decoded is left as it came, for the upstream to judge.
        """
        if request.route is not Route.INFERENCE:
            return body
        plain, headers = body, request.headers
        try:
            if b"content-encoding" in headers or b"transfer-encoding" in headers:
                for decoder in decoders_for(request.header_list):
                    plain = await self._decode_in_steps(decoder, plain)
            if to_utf8 := decoder_to_utf8(plain):
                plain = await self._decode_in_steps(to_utf8, plain)
        except InflateError:
            plain = body
        if plain is not body:
            dropped = (*_OF_ENCODED_BODY, b"content-type") if to_utf8 else _OF_ENCODED_BODY
            request.header_list = [pair for pair in request.header_list if pair[0] not in dropped]
            if to_utf8:  # the old label may name the old charset
                request.header_list.append((b"content-type", b"application/json"))
            request.headers = dict(request.header_list)
        self._memory.used -= self._held - len(plain)
        self._held = len(plain)
        return plain

    async def _decode_in_steps(self, decoder: Decoder, encoded: bytes) -> bytes:
        pieces, plain = decoder.pieces(encoded), io.BytesIO()
        while True:
            async with self._memory.decoding:
                until = monotonic() + _WORK_PER_TURN_S
                for piece in pieces:
                    self._take(len(piece), plain.tell() + len(piece))
                    plain.write(piece)
                    if monotonic() >= until:
                        break
                else:
                    if not decoder.is_complete:
                        raise InflateError("cut short")
                    return plain.getvalue()
                await asyncio.sleep(0)

    def release(self) -> None:
        self._memory.used -= self._held
        self._held = 0

    def _check_size(self, size: int) -> None:
        most = min(self._limits.body, self._limits.buffered)
        if size > most:
            key = "body" if most == self._limits.body else "buffered"
            why = f"the request body is larger than {most} bytes (limits.{key})"
            raise Refusal(Reason.BODY_TOO_LARGE, why)

    def _take(self, size: int, body_size: int) -> None:
        self._check_size(body_size)
        room = self._limits.buffered
        if self._held + size > SMALL_BODY_BYTES:
            room = max(room - int(room * _KEPT_FOR_SMALL_BODIES), min(self._limits.body, room))
        if self._memory.used + size > room:
            why = "too many large request bodies are being held (limits.buffered); try again"
            raise Refusal(Reason.BUFFER_FULL, why, TRY_AGAIN)
        self._memory.used += size
        self._held += size


class LargeBodies:
    def __init__(self, fingerprint_key: bytes) -> None:
        self._fingerprinter = Fingerprinter(fingerprint_key)
        # Bodies of a like size are read one at a time, which bounds the work and the copies.
        self._by_size: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def read(self, call: Call, body: bytes) -> Fingerprinted | None:
        """Does what `call.read_body` would. None if the call has no prompt."""
        async with self._by_size[len(body).bit_length() // _BITS_PER_SIZE_CLASS]:
            steps = self._steps(call, body)
            try:
                while True:
                    await asyncio.sleep(0)
                    until = monotonic() + _WORK_PER_TURN_S
                    next(steps)
                    while monotonic() < until:
                        next(steps)
            except StopIteration as done:
                found: Fingerprinted | None = done.value
            await asyncio.sleep(0)  # routing and sending come next
            return found

    def _steps(self, call: Call, body: bytes) -> Steps[Fingerprinted | None]:
        yield from read_large_body(call, body)
        if call.dialect is None or call.fields is None:
            return None
        parts = yield from large_prompt_parts(call.dialect.name, call.fields)
        prints = yield from self._fingerprinter.read_in_steps(call.options.model or "", parts)
        return parts, prints
