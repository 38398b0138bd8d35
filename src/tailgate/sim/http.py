"""Simulated engines on loopback ports, in real time.

The server is a small protocol of its own and not ASGI, so that a token costs one socket write and
no task switch, and so that a crash can really drop its sockets.
"""

import asyncio
import math
import resource
import signal
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from http.client import responses
from random import Random
from typing import Any, cast
from urllib.parse import unquote

import httptools
import msgspec
import uvloop
from cachetools import FIFOCache

from tailgate.sim.api import (
    VLLM_VERSION,
    ChatParams,
    CompletionParams,
    Exchange,
    Headers,
    Json,
    MessagesExchange,
    MessagesParams,
    anthropic_error_body,
    respond_error,
    respond_json,
)
from tailgate.sim.config import EngineConfig, Fault
from tailgate.sim.engine import Engine, Provider, make_engines, render_metrics
from tailgate.sim.request import (
    Answer,
    ApiError,
    KeyedPrompt,
    Prompt,
    Request,
    bad_request,
    count_tokens,
    draw_answer,
    token_ids,
    too_long,
)
from tailgate.sim.scheduler import RankStats, Timer, VirtualClock

_HOST = "127.0.0.1"
_BACKLOG = 4096
_IDLE_TIMEOUT_S = 5.0  # vLLM's, which a client's connection pool has to cope with.
_MAX_REQUEST_BYTES = 128 * 2**20
# Beyond this the process was stopped or starved. An engine would not make that up in a burst.
_MAX_CATCH_UP_S = 0.25

_TRUTH_ROUTE = "/sim/requests/"
_REMEMBERED_REQUESTS = 20_000
_DURATIONS = ("queue_s", "prefill_s", "decode_s", "ttft_s", "total_s")
_METRICS_TYPE = ("content-type", "text/plain; version=0.0.4; charset=utf-8")
_ENGINE_ONLY_FIELDS = ("ignore_eos", "min_tokens", "cache_salt", "chat_template_kwargs")
_ENGINE_ONLY_ROUTES = ("/health", "/ping", "/metrics", "/version", "/v1/chat/completions/render")
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


class PacedClock(VirtualClock):
    """The virtual clock, held to real time by the event loop.

    A callback sees the time it was due and not the time it ran, so lateness never adds up.
    """

    def __init__(self) -> None:
        super().__init__(epoch=time.time())
        self._loop = asyncio.get_running_loop()
        self._origin = time.monotonic()
        self._alarm: asyncio.Handle | None = None
        self._alarm_at = math.inf
        self._busy = False

    def call_at(self, when: float, callback: Callable[..., object], *args: Any) -> Timer:
        timer = super().call_at(when, callback, *args)
        if not self._busy:
            self._set_alarm()
        return timer

    @property
    def late_s(self) -> float:
        return time.monotonic() - self._origin - self.now

    @contextmanager
    def present(self) -> Iterator[None]:
        """Wraps whatever touches an engine from outside, so that it happens at the real time."""
        if self._busy:
            yield
            return
        self._busy = True
        try:
            self._catch_up()
            yield
            self.run(until=self.now)
        finally:
            self._busy = False
            self._set_alarm()

    def close(self) -> None:
        self._queue.clear()
        self._set_alarm()

    def _catch_up(self) -> None:
        elapsed = time.monotonic() - self._origin
        due = self.next_due()
        if due is not None and elapsed - due > _MAX_CATCH_UP_S:
            self.now = elapsed
        self.run(until=elapsed)

    def _set_alarm(self) -> None:
        due = self.next_due()
        if due == self._alarm_at:
            return
        if self._alarm:
            self._alarm.cancel()
        self._alarm, self._alarm_at = None, math.inf
        if due is not None:
            # uvloop rounds to whole milliseconds; rounding down would spin until the time comes.
            delay = math.ceil((self._origin + due - time.monotonic()) * 1e3) / 1e3
            self._alarm, self._alarm_at = self._loop.call_later(delay, self._ring), due

    def _ring(self) -> None:
        self._alarm, self._alarm_at = None, math.inf
        with self.present():
            pass


@dataclass(slots=True)
class HttpRequest:
    method: str = ""
    target: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    keep_alive: bool = False


class Connection(asyncio.Protocol):
    """Hands requests to `handle` one at a time. It answers with `respond` or a stream."""

    _transport: asyncio.Transport

    def __init__(
        self,
        handle: Callable[[HttpRequest, "Connection"], None],
        on_open: Callable[["Connection"], None],
        on_close: Callable[["Connection"], None],
    ) -> None:
        self.on_abandoned: Callable[[], None] | None = None  # The client left in mid-answer.
        self._handle = handle
        self._on_open = on_open
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._incoming = HttpRequest()
        self._incoming_bytes = 0
        self._received: deque[HttpRequest] = deque()
        self._answering: HttpRequest | None = None
        self._draining = False
        self._idle_timer: asyncio.TimerHandle | None = None

    def respond(self, status: int, headers: Headers = (), body: bytes = b"") -> None:
        self._write(_head(status, [*headers, ("content-length", str(len(body)))]) + body)
        self._finish()

    def start_stream(self, headers: Headers) -> None:
        self._write(_head(200, [*headers, ("transfer-encoding", "chunked")]))

    def send(self, data: bytes) -> None:
        self._write(b"%x\r\n%b\r\n" % (len(data), data))

    def end_stream(self, data: bytes) -> None:
        self._write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data))
        self._finish()

    def close_when_idle(self) -> None:
        self._draining = True
        if self._answering is None and not self._received and not self._incoming_bytes:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _finish(self) -> None:
        answered, self._answering, self.on_abandoned = self._answering, None, None
        if self._draining or answered is None or not answered.keep_alive:
            self._transport.close()
        elif self._received:
            self._loop.call_soon(self._answer_next)
        elif not self._incoming_bytes:
            self._idle_timer = self._loop.call_later(_IDLE_TIMEOUT_S, self._transport.close)

    def _answer_next(self) -> None:
        if self._received and self._answering is None and not self._transport.is_closing():
            self._answering = self._received.popleft()
            self._handle(self._answering, self)

    def _refuse(self, status: int) -> None:
        if self._answering is None:
            self.respond(status, [("connection", "close")])
        self._transport.close()

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    # Called by asyncio.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._on_open(self)

    def data_received(self, data: bytes) -> None:
        self._stop_idle_timer()
        self._incoming_bytes += len(data)
        if self._incoming_bytes > _MAX_REQUEST_BYTES:
            self._refuse(413)
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(400)
        else:
            self._answer_next()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_idle_timer()
        if self.on_abandoned:
            self.on_abandoned()
        self._on_close(self)

    # Called by httptools.

    def on_url(self, url: bytes) -> None:
        self._incoming.target += url.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._incoming.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._incoming.headers.get("expect", "").lower() == "100-continue":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._incoming.body += body

    def on_message_complete(self) -> None:
        self._incoming.method = self._parser.get_method().decode()
        self._incoming.keep_alive = self._parser.should_keep_alive()
        self._received.append(self._incoming)
        self._incoming, self._incoming_bytes = HttpRequest(), 0


def _head(status: int, headers: Headers) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
    return f"HTTP/1.1 {status} {responses.get(status, '')}\r\n{lines}\r\n".encode("latin-1")


class Api:
    """A replica's routes: vLLM's, and one that tells the truth about a request."""

    def __init__(self, engine: Engine, clock: PacedClock) -> None:
        self.requests: FIFOCache[str, Request] = FIFOCache(_REMEMBERED_REQUESTS)  # By request ID.
        self._engine = engine
        self._clock = clock
        self._id_random = Random(f"{engine.seed}/ids")
        self._length_random = Random(f"{engine.seed}/lengths")

    def handle(self, http: HttpRequest, connection: Connection) -> None:
        engine = self._engine
        request_id = self._request_id(http)
        headers = [("x-request-id", request_id)] if engine.config.request_id_headers else []
        with self._clock.present():
            match http.method, http.target.partition("?")[0]:
                case "POST", "/v1/chat/completions":
                    self._infer(ChatParams, http, connection, request_id, headers)
                case "POST", "/v1/completions":
                    self._infer(CompletionParams, http, connection, request_id, headers)
                case "POST", "/v1/chat/completions/render":
                    _render(http, connection, headers)
                case "GET", "/health" | "/ping":
                    connection.respond(200, headers)
                case "GET", "/metrics":
                    connection.respond(200, [_METRICS_TYPE], render_metrics(engine).encode())
                case "GET", path if body := self._document(path):
                    respond_json(connection, 200, body, headers)
                case "HEAD", _:
                    connection.respond(405, headers)
                case _:
                    respond_json(connection, 404, {"detail": "Not Found"}, headers)

    def _request_id(self, http: HttpRequest) -> str:
        return http.headers.get("x-request-id") or f"{self._id_random.getrandbits(64):016x}"

    def _document(self, path: str) -> Json | None:
        config = self._engine.config
        if path == "/version":
            return {"version": VLLM_VERSION}
        if path == "/v1/models":
            created = int(self._clock.epoch + self._clock.now)
            card = {"id": config.model, "object": "model", "created": created, "owned_by": "vllm"}
            card |= {"root": config.model, "parent": None, "max_model_len": config.context_limit}
            return {"object": "list", "data": [card | {"permission": []}]}
        if path.startswith(_TRUTH_ROUTE):
            request = self.requests.get(unquote(path.removeprefix(_TRUTH_ROUTE)))
            return _truth_of(request) if request else None
        return None

    def _infer(
        self,
        kind: type[ChatParams] | type[CompletionParams],
        http: HttpRequest,
        connection: Connection,
        request_id: str,
        headers: Headers,
    ) -> None:
        try:
            params: ChatParams | CompletionParams = msgspec.json.decode(http.body, type=kind)
            text = params.render()
        except _UNREADABLE as problem:
            respond_error(connection, bad_request(str(problem)), headers)
            return
        tokens = count_tokens(text)
        if error := self._refusal(params, tokens):
            respond_error(connection, error, headers)
            return
        exchange = Exchange(self._engine, connection, params, request_id, headers)
        connection.on_abandoned = partial(self._abandon, exchange.cancel)
        answers = [self._draw(params, tokens) for _ in range(params.n or 1)]
        exchange.start(self._prompt_of(params, text), answers, _pinned_rank(http))
        self._remember(request_id, exchange.requests[0])

    def _prompt_of(self, params: ChatParams | CompletionParams, text: bytes) -> Prompt:
        config = self._engine.config
        if not config.prefix_caching:
            return Prompt(count_tokens(text))
        return Prompt.from_text(text, config.block_size, params.cache_salt or "")

    def _refusal(self, params: ChatParams | CompletionParams, tokens: int) -> ApiError | None:
        config = self._engine.config
        if params.model and params.model != config.model:
            return _unknown_model(params.model, config.model)
        if params.stream_options and not params.stream:
            message = "Stream options can only be defined when `stream=True`."
            return bad_request(message, "stream_options")
        if tokens + (params.max_tokens or 1) > config.context_limit:
            return too_long(tokens, params.max_tokens or 1, config.context_limit)
        return None

    def _draw(self, params: ChatParams | CompletionParams, prompt_tokens: int) -> Answer:
        config = self._engine.config
        chat = params if isinstance(params, ChatParams) else None
        return draw_answer(
            config,
            self._length_random,
            max_tokens=params.max_tokens or config.context_limit - prompt_tokens,
            min_tokens=params.min_tokens or 0,
            ignore_eos=bool(params.ignore_eos),
            effort=chat.effort(config.thinking) if chat else None,
            thinking_budget=chat.thinking_token_budget if chat else None,
        )

    def _remember(self, request_id: str, request: Request) -> None:
        # The engine has taken the block hashes, which are most of a request's size.
        request.prompt = Prompt(request.prompt.tokens)
        self.requests[request_id] = request

    def _abandon(self, cancel: Callable[..., None], *args: Any) -> None:
        with self._clock.present():
            cancel(*args)


def _render(http: HttpRequest, connection: Connection, headers: Headers) -> None:
    """vllm-router asks for a prompt's tokens, and without them routes by load alone."""
    try:
        text = msgspec.json.decode(http.body, type=ChatParams).render()
    except _UNREADABLE as problem:
        respond_error(connection, bad_request(str(problem)), headers)
    else:
        respond_json(connection, 200, {"token_ids": token_ids(text)}, headers)


def _pinned_rank(http: HttpRequest) -> int | None:
    try:
        return int(http.headers.get("x-data-parallel-rank", ""))
    except ValueError:
        return None


def _truth_of(request: Request) -> Json:
    durations = {name: getattr(request.truth, name) for name in _DURATIONS}
    summary = {"outcome": request.outcome, "prompt_tokens": request.prompt.tokens}
    return summary | asdict(request.truth) | durations


def _unknown_model(asked: str, served: str) -> ApiError:
    message = f"The model `{asked}` does not exist. Valid aliases: {served}."
    return ApiError(404, "NotFoundError", message, "model")


class ProviderApi(Api):
    """A provider's routes: OpenAI's and Anthropic's, without /metrics or /health."""

    def handle(self, http: HttpRequest, connection: Connection) -> None:
        path = http.target.partition("?")[0]
        if (http.method, path) == ("POST", "/v1/messages"):
            with self._clock.present():
                self._answer_messages(http, connection)
        elif path in _ENGINE_ONLY_ROUTES and http.method != "HEAD":
            respond_json(connection, 404, {"detail": "Not Found"}, [])
        else:
            super().handle(http, connection)

    def _document(self, path: str) -> Json | None:
        if path != "/v1/models":
            return super()._document(path)
        card = {"id": self._engine.config.model, "object": "model", "owned_by": "system"}
        return {"object": "list", "data": [card | {"created": int(self._clock.epoch)}]}

    def _refusal(self, params: ChatParams | CompletionParams, tokens: int) -> ApiError | None:
        for name in _ENGINE_ONLY_FIELDS:
            if getattr(params, name, None) is not None:
                return bad_request(f"Unknown parameter: '{name}'.", name)
        return super()._refusal(params, tokens)

    def _prompt_of(self, params: ChatParams | CompletionParams, text: bytes) -> Prompt:
        plain = Prompt.from_text(text, self._engine.config.block_size)
        return KeyedPrompt(
            plain.tokens, plain.blocks, plain.block_size, params.prompt_cache_key or ""
        )

    def _answer_messages(self, http: HttpRequest, connection: Connection) -> None:
        config, request_id = self._engine.config, self._request_id(http)
        headers: Headers = [("request-id", f"req_{request_id}")]
        refuse = partial(respond_error, connection, headers=headers, body_of=anthropic_error_body)
        try:
            params = msgspec.json.decode(http.body, type=MessagesParams)
            prompt = params.prompt()
        except _UNREADABLE as problem:
            refuse(bad_request(str(problem)))
            return
        if params.model != config.model:
            refuse(_unknown_model(params.model, config.model))
            return
        thinks = params.thinking.type != "disabled" if params.thinking else config.thinking
        answer = draw_answer(
            config,
            self._length_random,
            max_tokens=params.max_tokens,
            effort="medium" if thinks else None,
            thinking_budget=params.thinking.budget_tokens if params.thinking else None,
        )
        exchange = MessagesExchange(self._engine, connection, answer, request_id, headers)
        request = exchange.start(prompt, bool(params.stream))
        connection.on_abandoned = partial(self._abandon, self._engine.cancel, request)
        self._remember(request_id, request)


class Replica:
    """An engine on a loopback port, which is open exactly while the engine is up.

    The port stays bound while it is down, so that it comes back at the same address.
    """

    def __init__(self, engine: Engine, clock: PacedClock, port: int = 0) -> None:
        self.engine = engine
        self._clock = clock
        self._api = (ProviderApi if isinstance(engine, Provider) else Api)(engine, clock)
        self._socket = _bind(port)
        self.port: int = self._socket.getsockname()[1]
        self._server: asyncio.Server | None = None
        self._connections: set[Connection] = set()
        self._no_connections = asyncio.Event()
        self._no_connections.set()
        self._draining = False
        self._port_lock = asyncio.Lock()
        self._port_updates: set[asyncio.Task[None]] = set()
        engine.on_up_or_down = self._engine_went_up_or_down

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.port}"

    @property
    def requests(self) -> Mapping[str, Request]:
        """Recent requests by request ID, each with its `outcome` and `truth`."""
        return self._api.requests

    @property
    def open_connections(self) -> int:
        return len(self._connections)

    def stats(self) -> list[RankStats]:
        with self._clock.present():
            return self.engine.stats()

    def inject(self, fault: Fault | str) -> Fault:
        """Schedule a fault, counting its `at` from now. The result can be given to `lift`."""
        fault = Fault.parse(fault) if isinstance(fault, str) else fault
        with self._clock.present():
            self.engine.inject(fault)
        return fault

    def lift(self, fault: Fault) -> None:
        with self._clock.present():
            self.engine.lift(fault)

    async def start(self) -> None:
        self._draining = False
        with self._clock.present():
            self.engine.start()
        await self._update_port()

    async def stop(self) -> None:
        """Refuse new connections, let open requests finish, then go down."""
        self._draining = True
        await self._update_port()
        for connection in list(self._connections):
            connection.close_when_idle()
        await self._no_connections.wait()
        await self.crash()

    async def crash(self) -> None:
        """Go down as if killed: every connection is cut."""
        with self._clock.present():
            self.engine.crash()
        await self._update_port()
        await self._no_connections.wait()

    async def restart(self) -> None:
        await self.crash()
        await self.start()

    async def close(self) -> None:
        """Go down for good and give up the port."""
        self._draining = True  # Whatever the fault schedule still holds, stay closed.
        await self.crash()
        self.engine.on_up_or_down = None
        await asyncio.gather(*self._port_updates)
        self._socket.close()

    def _engine_went_up_or_down(self) -> None:
        if not self.engine.up:
            self._stop_listening()
            for connection in list(self._connections):
                connection.abort()
        update = asyncio.create_task(self._update_port())
        self._port_updates.add(update)
        update.add_done_callback(self._port_updates.discard)

    @property
    def _accepting(self) -> bool:
        return self.engine.up and not self._draining

    async def _update_port(self) -> None:
        async with self._port_lock:
            if self._accepting and self._server is None:
                self._server = await asyncio.get_running_loop().create_server(
                    lambda: Connection(self._api.handle, self._opened, self._closed),
                    sock=self._socket,
                    backlog=_BACKLOG,
                )
            if not self._accepting:
                self._stop_listening()

    def _stop_listening(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
            self._socket = _bind(self.port)

    def _opened(self, connection: Connection) -> None:
        self._connections.add(connection)
        self._no_connections.clear()
        if not self._accepting:
            connection.abort()

    def _closed(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if not self._connections:
            self._no_connections.set()


def _bind(port: int) -> socket.socket:
    # asyncio turns off Nagle's algorithm only on sockets that name their protocol.
    bound = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((_HOST, port))
    except OSError as error:
        bound.close()
        raise OSError(error.errno, f"cannot listen on {_HOST}:{port}: {error.strerror}") from None
    return bound


@asynccontextmanager
async def running_fleet(
    replicas: int = 1,
    config: EngineConfig | None = None,
    *,
    port: int = 0,
    seed: int = 0,
    faults: Iterable[Fault] = (),
) -> AsyncIterator[list[Replica]]:
    """Replicas on consecutive ports from `port`, or on any free ports if it is 0."""
    async with AsyncExitStack() as stack:
        clock = PacedClock()
        stack.callback(clock.close)
        fleet = []
        for index, engine in enumerate(make_engines(clock, replicas, config, seed, faults)):
            replica = Replica(engine, clock, port and port + index)
            stack.push_async_callback(replica.close)
            fleet.append(replica)
            if engine.up:
                await replica.start()
        yield fleet


def serve_until_signalled(
    replicas: int, config: EngineConfig, *, port: int, seed: int, faults: Iterable[Fault]
) -> None:
    async def serve() -> None:
        signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        async with running_fleet(replicas, config, port=port, seed=seed, faults=faults) as fleet:
            for index, replica in enumerate(fleet):
                print(f"replica {index} serves {config.model} at {replica.url}", flush=True)
            await signalled.wait()

    # The usual soft limit of 1,024 files is less than a load test opens.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(serve())
