"""The virtual clock, held to real time by the event loop.

A replica's routes: vLLM's, and one that tells the truth about a request.

A provider's routes: OpenAI's and Anthropic's. It has no /metrics and no /health.

An engine on a loopback port, which is open exactly while the engine is up.

A fleet as a process of its own.
"""

import asyncio
import math
import resource
import signal
import socket
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import asdict
from random import Random
from typing import Any
from urllib.parse import unquote

import msgspec
import uvloop

from tailgate.sim import api
from tailgate.sim import request as errors
from tailgate.sim.api import (
    ChatParams,
    CompletionParams,
    Connection,
    Exchange,
    Headers,
    HttpRequest,
    MessagesExchange,
    MessagesParams,
    refuse_message,
    respond_error,
    respond_json,
)
from tailgate.sim.config import EngineConfig, Fault
from tailgate.sim.engine import Engine, make_engines, render_metrics
from tailgate.sim.provider import KeyedPrompt, Provider
from tailgate.sim.request import (
    Answer,
    ApiError,
    Prompt,
    Request,
    count_tokens,
    draw_answer,
    token_ids,
)
from tailgate.sim.scheduler import RankStats, Timer, VirtualClock

# Beyond this the process was stopped or starved. An engine would not make that up in a burst.
_MAX_CATCH_UP_S = 0.25


class PacedClock(VirtualClock):
    """A callback sees the time it was due, not the time it ran, so lateness never adds up."""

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


_TRUTH_ROUTE = "/sim/requests/"
_REMEMBERED_REQUESTS = 20_000
_METRICS_TYPE = ("content-type", "text/plain; version=0.0.4; charset=utf-8")
_DURATIONS = ("queue_s", "prefill_s", "decode_s", "ttft_s", "total_s")


class Api:
    def __init__(self, engine: Engine, clock: PacedClock) -> None:
        self.requests: OrderedDict[str, Request] = OrderedDict()  # By request ID, oldest first.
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

    def _document(self, path: str) -> api.Json | None:
        config = self._engine.config
        if path == "/version":
            return {"version": api.VLLM_VERSION}
        if path == "/v1/models":
            created = int(self._clock.epoch + self._clock.now)
            return api.model_list(config.model, created, config.context_limit)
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
        except (msgspec.DecodeError, ValueError, RecursionError) as problem:
            respond_error(connection, errors.bad_request(str(problem)), headers)
            return
        tokens = count_tokens(text)
        if error := self._fault_in(params, tokens):
            respond_error(connection, error, headers)
            return
        exchange = Exchange(self._engine, connection, params, request_id, headers)

        def abandoned() -> None:
            with self._clock.present():
                exchange.cancel()

        connection.on_abandoned = abandoned
        answers = [self._draw(params, tokens) for _ in range(params.n or 1)]
        exchange.start(self._prompt_of(params, text), answers, _pinned_rank(http))
        self._remember(request_id, exchange.requests[0])

    def _prompt_of(self, params: ChatParams | CompletionParams, text: bytes) -> Prompt:
        config = self._engine.config
        if not config.prefix_caching:
            return Prompt(count_tokens(text))
        return Prompt.from_text(text, config.block_size, params.cache_salt or "")

    def _fault_in(self, params: ChatParams | CompletionParams, tokens: int) -> ApiError | None:
        config = self._engine.config
        if params.model and params.model != config.model:
            return errors.unknown_model(params.model, config.model)
        if params.stream_options and not params.stream:
            message = "Stream options can only be defined when `stream=True`."
            return errors.bad_request(message, "stream_options")
        if tokens + (params.max_tokens or 1) > config.context_limit:
            return errors.too_long(tokens, params.max_tokens or 1, config.context_limit)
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
        self.requests.move_to_end(request_id)
        if len(self.requests) > _REMEMBERED_REQUESTS:
            self.requests.popitem(last=False)


def _render(http: HttpRequest, connection: Connection, headers: Headers) -> None:
    """vllm-router asks for a prompt's tokens, and without them routes by load alone."""
    try:
        text = msgspec.json.decode(http.body, type=ChatParams).render()
    except (msgspec.DecodeError, ValueError, RecursionError) as problem:
        respond_error(connection, errors.bad_request(str(problem)), headers)
    else:
        respond_json(connection, 200, {"token_ids": token_ids(text)}, headers)


def _pinned_rank(http: HttpRequest) -> int | None:
    try:
        return int(http.headers.get("x-data-parallel-rank", ""))
    except ValueError:
        return None


def _truth_of(request: Request) -> api.Json:
    durations = {name: getattr(request.truth, name) for name in _DURATIONS}
    summary = {"outcome": request.outcome, "prompt_tokens": request.prompt.tokens}
    return summary | asdict(request.truth) | durations


_ENGINE_ONLY_FIELDS = ("ignore_eos", "min_tokens", "cache_salt", "chat_template_kwargs")
_ENGINE_ONLY_ROUTES = ("/health", "/ping", "/metrics", "/version", "/v1/chat/completions/render")


class ProviderApi(Api):
    def handle(self, http: HttpRequest, connection: Connection) -> None:
        path = http.target.partition("?")[0]
        if (http.method, path) == ("POST", "/v1/messages"):
            with self._clock.present():
                self._answer_messages(http, connection)
        elif path in _ENGINE_ONLY_ROUTES and http.method != "HEAD":
            respond_json(connection, 404, {"detail": "Not Found"}, [])
        else:
            super().handle(http, connection)

    def _document(self, path: str) -> api.Json | None:
        if path != "/v1/models":
            return super()._document(path)
        card = {"id": self._engine.config.model, "object": "model", "owned_by": "system"}
        return {"object": "list", "data": [card | {"created": int(self._clock.epoch)}]}

    def _fault_in(self, params: ChatParams | CompletionParams, tokens: int) -> ApiError | None:
        for name in _ENGINE_ONLY_FIELDS:
            if getattr(params, name, None) is not None:
                return errors.bad_request(f"Unknown parameter: '{name}'.", name)
        return super()._fault_in(params, tokens)

    def _prompt_of(self, params: ChatParams | CompletionParams, text: bytes) -> Prompt:
        plain = Prompt.from_text(text, self._engine.config.block_size)
        return KeyedPrompt(
            plain.tokens, plain.blocks, plain.block_size, params.prompt_cache_key or ""
        )

    def _answer_messages(self, http: HttpRequest, connection: Connection) -> None:
        config, request_id = self._engine.config, self._request_id(http)
        headers: Headers = [("request-id", f"req_{request_id}")]
        try:
            params = msgspec.json.decode(http.body, type=MessagesParams)
            prompt = params.prompt()
        except (msgspec.DecodeError, ValueError, RecursionError) as problem:
            refuse_message(connection, errors.bad_request(str(problem)), headers)
            return
        if params.model != config.model:
            refuse_message(connection, errors.unknown_model(params.model, config.model), headers)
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

        def abandoned() -> None:
            with self._clock.present():
                self._engine.cancel(request)

        connection.on_abandoned = abandoned
        self._remember(request_id, request)


_HOST = "127.0.0.1"
_BACKLOG = 4096


class Replica:
    """Keeps its port while it is down, so that it comes back at the same address."""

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

    _allow_many_sockets()
    uvloop.run(serve())


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 files is less than a load test opens."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
