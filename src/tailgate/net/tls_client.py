"""The client for TLS and egress proxies, on httpx2.

It is slower than the plain client, but no code of ours stands between a key and the internet.
"""

import asyncio
import logging
import re
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx2

from tailgate.net.transport import (
    IDLE_CONNECTION_S,
    KEEP_ALIVE,
    NOT_IN_HEADERS,
    Origin,
    Receiver,
    UpstreamRequest,
)
from tailgate.record import Reason

log = logging.getLogger(__name__)
# The library has one exception for a response that is cut off and one that is malformed.
_CUT_OFF = re.compile(r"Server disconnected|peer (unexpectedly )?closed")
_SLICE_BYTES = 256 * 1024
# Under TLS 1.3, a server refuses our certificate only after we have begun to send.
_CERTIFICATE_REFUSED = re.compile(r"ALERT_(\w*CERTIFICATE|UNKNOWN_CA)")

OnTls = Callable[[str | None], None]  # told after each call why TLS failed, or None


class HttpxTransport:
    def __init__(
        self,
        origin: Origin,
        tls: ssl.SSLContext,
        proxy: str | None,
        on_tls: OnTls | None = None,
        settle_s: float = 0.0,
    ) -> None:
        def pool(kept: int | None) -> httpx2.AsyncHTTPTransport:
            limits = httpx2.Limits(
                max_connections=None,
                max_keepalive_connections=kept,
                keepalive_expiry=IDLE_CONNECTION_S,
            )
            return httpx2.AsyncHTTPTransport(
                verify=tls, limits=limits, proxy=proxy, socket_options=KEEP_ALIVE
            )

        self._base = httpx2.URL(f"{origin.scheme}://{origin.authority}")
        self.tls = tls
        self._on_tls = on_tls
        self._settle_s = settle_s
        self._new_pool = pool
        self._reusing, self._fresh = pool(None), pool(0)
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle_timer: asyncio.TimerHandle | None = None

    def send(self, request: UpstreamRequest, receiver: Receiver) -> "_Transfer":
        pool = self._fresh if request.fresh_connection else self._reusing
        transfer = _Transfer(receiver, self._on_tls, self._settle_s)
        self._tasks.add(task := transfer.start(pool, self._base, request))
        task.add_done_callback(self._on_done)
        return transfer

    def expect(self, requests: int) -> None:
        """The library connects only for a request."""

    def _on_done(self, task: asyncio.Task[None]) -> None:
        # The library closes idle connections only when it is next used, which may be never.
        self._tasks.discard(task)
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._idle_timer = task.get_loop().call_later(IDLE_CONNECTION_S, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if not self._tasks:
            idle, self._reusing = self._reusing, self._new_pool(None)
            self._closing = asyncio.create_task(idle.aclose())

    async def aclose(self) -> None:
        for task in self._tasks:
            task.remove_done_callback(self._on_done)
            task.cancel()
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        await self._reusing.aclose()
        await self._fresh.aclose()


class _Body(httpx2.AsyncByteStream):
    """Sent in slices, so that encrypting a large body doesn't hold up other streams."""

    def __init__(self, request: UpstreamRequest) -> None:
        self._body = request.body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        body, self._body = self._body, b""
        for piece in (body,) if isinstance(body, bytes) else body.pieces:
            for at in range(0, len(piece), _SLICE_BYTES):
                yield bytes(piece[at : at + _SLICE_BYTES])


class _Transfer:
    def __init__(self, receiver: Receiver, on_tls: OnTls | None, settle_s: float) -> None:
        self.os_error: OSError | None = None
        self._settle_s = settle_s
        self._receiver = receiver
        self._on_tls = on_tls
        self._reused = True
        self._sent = False
        self._over = False
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._task: asyncio.Task[None] | None = None

    def start(
        self, pool: httpx2.AsyncHTTPTransport, base: httpx2.URL, request: UpstreamRequest
    ) -> asyncio.Task[None]:
        self._task = asyncio.create_task(self._run(pool, base, request))
        return self._task

    def pause(self) -> None:
        self._flowing.clear()

    def resume(self) -> None:
        self._flowing.set()

    def close(self) -> None:
        task, self._task = self._task, None  # once cancelled, its traceback refers back to us
        if not self._over:
            self._over = True
            if task is not None and task is not asyncio.current_task():
                task.cancel()

    async def _run(
        self, pool: httpx2.AsyncHTTPTransport, base: httpx2.URL, request: UpstreamRequest
    ) -> None:
        failure = None
        try:
            # Built by hand and sent without a client: no added headers, cookies or redirects.
            outgoing = httpx2.Request(
                request.method,
                base.copy_with(raw_path=request.target),
                headers=request.headers,
                stream=_Body(request),
                extensions={"trace": self._trace},
            )
            del request  # a stream can last an hour
            response = await pool.handle_async_request(outgoing)
            self._tell_of_tls(None)
            try:
                await self._deliver(response)
                if self._settle_s and not self._over:
                    self._conclude(None)
                    await asyncio.sleep(self._settle_s)  # closing gives the connection back
            finally:
                await response.aclose()
        except Exception as error:
            tls_error = self._tls_error(error)
            self._tell_of_tls(tls_error)
            failure = Reason.TLS_FAILED if tls_error else self._name(error)
            self.os_error = None if self._sent else _os_error(error)
            _drop_tracebacks(error)
        self._conclude(failure)

    def _conclude(self, failure: Reason | None) -> None:
        if not self._over:
            self._over = True
            if failure:
                self._receiver.on_error(failure)
            else:
                self._receiver.on_end()

    async def _deliver(self, response: httpx2.Response) -> None:
        if any(value.translate(None, NOT_IN_HEADERS) != value for _, value in response.headers.raw):
            raise httpx2.DecodingError("a control character in a header")
        if not self._over:
            headers = [(name.lower(), value) for name, value in response.headers.raw]
            self._receiver.on_head(response.status_code, headers)
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        pieces = aiter(response.stream)
        while not self._over and (data := await anext(pieces, None)) is not None:
            self._receiver.on_body(data)
            if not self._over:
                await self._flowing.wait()

    async def _trace(self, step: str, details: dict[str, Any]) -> None:
        if step.endswith("connect_tcp.started"):
            self._reused = False
        elif step.endswith("send_request_headers.started"):
            if self._over:  # anyio can swallow a cancellation while it connects
                raise asyncio.CancelledError
            if details["request"].method != b"CONNECT":
                self._sent = True
                self._receiver.on_sending(self._reused)

    def _tell_of_tls(self, error: str | None) -> None:
        if self._on_tls is not None:
            self._on_tls(error)

    def _tls_error(self, error: BaseException | None) -> str | None:
        """In OpenSSL's own words."""
        while error is not None and not isinstance(error, ssl.SSLError):
            error = error.__cause__ or error.__context__
        code = getattr(error, "reason", None) or "HANDSHAKE_BROKEN_OFF"
        if error is None or (self._sent and not _CERTIFICATE_REFUSED.search(code)):
            return None
        return getattr(error, "verify_message", None) or code.lower().replace("_", " ")

    def _name(self, error: Exception) -> Reason:
        if isinstance(error, httpx2.ProxyError):
            return Reason.PROXY_FAILED
        malformed = isinstance(error, httpx2.RemoteProtocolError) and not _CUT_OFF.match(str(error))
        if self._sent and (malformed or isinstance(error, httpx2.DecodingError)):
            return Reason.BAD_RESPONSE
        if not isinstance(error, httpx2.HTTPError | OSError):
            log.error("relaying a response failed with %s", type(error).__name__)
        return Reason.RESET if self._sent else Reason.CONNECT_FAILED


def _os_error(error: BaseException | None) -> OSError | None:
    """A copy of the system's own error, from under those that the libraries wrap it in."""
    while error is not None and not (isinstance(error, OSError) and error.errno):
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else (None,)
        error = members[0] or error.__cause__ or error.__context__
    return error and type(error)(*error.args)


def _drop_tracebacks(error: BaseException | None) -> None:
    """The libraries' frames refer back to their errors, and would keep the whole request alive."""
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in (error.__cause__, error.__context__, *members):
            _drop_tracebacks(other)
