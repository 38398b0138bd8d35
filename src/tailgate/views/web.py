"""The UI as a web app: its routes, the guard that stands before them, and a server for it.

`tailgate ui` serves it alone, and `tailgate watch` adds routes and serves it on its own event loop.
"""

import asyncio
import hmac
import os
import re
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import parse_qsl

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailgate.config import Address, Settings, load_secrets
from tailgate.config.units import names_loopback
from tailgate.errors import ConfigError, StoreError
from tailgate.net.server import bind
from tailgate.views.html import render
from tailgate.views.pages import OF_THE_PLAN, OF_THE_REPORT, NotFound, Pages, Query, asks_for_a_plan

COOKIE = "tailgate_session"
SESSION_S = 12 * 3600

_REFRESH_S = ("30", "300")
_LOOKUPS_AT_ONCE = 2
_LAST_PAGES_S = 2  # to finish, once the server is told to stop
_LONGEST_FORM = 16_384
_LOCAL_PATH = re.compile(r"/(report|plan|find|explain|incidents(/[\w-]+)?)?(\?[!-~]*)?", re.ASCII)
# Each page's own policy, which allows only its style sheet, applies as well.
_HEADERS = [
    (b"content-security-policy", b"script-src 'none'; connect-src 'none'; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]

StillThere = Callable[[], Awaitable[bool]]


def ui_app(pages: Pages, access: "Access", defaults: Mapping[str, str]) -> FastAPI:
    """`defaults` are the filters of a page whose address doesn't name them."""
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(_guarded, access=access)
    reports, plans, lookups = Builder(), Builder(), asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    def query_of(path: str, given: Mapping[str, str]) -> Query:
        return Query(path, given, defaults, can_sign_out=access.token is not None)

    async def answer(
        request: Request, path: str, make: Callable[[Query], Awaitable[str | None]]
    ) -> Response:
        query = query_of(path, request.query_params)
        try:
            query.check()
            response: Response = HTMLResponse(await make(query))
        except ConfigError as error:
            return _message(400, "That can't be used", error, query)
        except NotFound as error:
            return _message(404, "Nothing found", error, query)
        except StoreError as error:
            response = _message(503, "The records can't be read", error, query)
        if query["refresh"] in _REFRESH_S:
            response.headers["refresh"] = query["refresh"]
        return response

    async def look_up(page: Callable[[Query], str], query: Query) -> str:
        async with lookups:
            return await asyncio.to_thread(page, query)

    @app.get("/")
    async def front(request: Request) -> Response:
        """With filters it is the report, so that a report's link can always be opened."""
        is_report = any(name in request.query_params for name in OF_THE_REPORT)
        return await (report if is_report else incidents)(request)

    @app.get("/incidents")
    async def incidents(request: Request) -> Response:
        # It is cheap, so it doesn't wait its turn behind someone's large search.
        return await answer(
            request, "/incidents", lambda query: asyncio.to_thread(pages.incidents, query)
        )

    @app.get("/incidents/{incident_id}")
    async def incident(request: Request, incident_id: str) -> Response:
        page = partial(pages.incident, incident_id)
        return await answer(request, "/incidents", partial(look_up, page))

    @app.get("/report")
    async def report(request: Request) -> Response:
        async def build(query: Query) -> str | None:
            key = (*(query[name] for name in OF_THE_REPORT), *query.ignored)
            return await reports.page(
                key, partial(pages.report, query), partial(_is_there, request)
            )

        return await answer(request, "/report", build)

    @app.get("/plan")
    async def plan(request: Request) -> Response:
        async def build(query: Query) -> str | None:
            if not asks_for_a_plan(query):
                return await look_up(pages.plan, query)
            key = (*(query[name] for name in (*OF_THE_PLAN, *OF_THE_REPORT)), *query.ignored)
            return await plans.page(key, partial(pages.plan, query), partial(_is_there, request))

        return await answer(request, "/plan", build)

    @app.get("/find")
    async def find(request: Request) -> Response:
        return await answer(request, "/find", partial(look_up, pages.find))

    @app.get("/explain")
    async def explain(request: Request) -> Response:
        return await answer(request, "/explain", partial(look_up, pages.explain))

    @app.exception_handler(HTTPException)
    async def no_such_page(_: Request, error: HTTPException) -> Response:
        return _message(error.status_code, "No such page", error.detail, query_of("/", {}))

    return app


async def _is_there(request: Request) -> bool:
    return not await request.is_disconnected()


def _message(status: int, title: str, text: object, query: Query) -> Response:
    return HTMLResponse(render("ui/message.html", title=title, text=str(text), query=query), status)


@dataclass
class _Build:
    readers: list[StillThere] = field(default_factory=list)
    task: asyncio.Task[str | None] = field(init=False)


class Builder:
    """Builds pages one at a time, however often a page is reloaded."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._builds: dict[Hashable, _Build] = {}

    async def page(self, key: Hashable, make: Callable[[], str], reader: StillThere) -> str | None:
        """Those who ask for one `key` meanwhile share a build. None if all left before its turn."""
        build = self._builds.get(key)
        if build is None:
            build = self._builds[key] = _Build()
            build.task = asyncio.create_task(self._build(key, make))
        build.readers.append(reader)
        return await asyncio.shield(build.task)

    async def _build(self, key: Hashable, make: Callable[[], str]) -> str | None:
        try:
            async with self._turn:
                for still_there in self._builds[key].readers:
                    if await still_there():
                        return await asyncio.to_thread(make)
                return None
        finally:
            del self._builds[key]


@dataclass(frozen=True, repr=False)
class Access:
    """Who may see the pages."""

    token: bytes | None
    on_loopback: bool

    def allows_host(self, request: Request) -> bool:
        """Any web site can point a name of its own at 127.0.0.1."""
        return not self.on_loopback or names_loopback(request.headers.get("host", ""))

    def allows(self, request: Request) -> bool:
        if self.token is None:
            return True
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self.is_token(given):
            return True
        cookie = request.cookies.get(COOKIE, "")
        ends = re.match(r"\d{1,12}", cookie)
        return bool(
            ends
            and int(ends[0]) > time.time()
            and hmac.compare_digest(cookie.encode(), self._session(int(ends[0])).encode())
        )

    def is_token(self, given: str) -> bool:
        return bool(self.token) and hmac.compare_digest(given.strip().encode(), self.token or b"")

    def new_session(self) -> str:
        return self._session(int(time.time()) + SESSION_S)

    def _session(self, ends: int) -> str:
        """Signed, so that the cookie doesn't hold the token and any replica of the UI takes it."""
        return f"{ends}.{hmac.new(self.token or b'', b'session %d' % ends, 'sha256').hexdigest()}"


def access_to(
    address: Address, settings: Settings, token_env: str | None, open_to_all: bool
) -> Access:
    """Raises ConfigError where others could read the records by mistake."""
    variable = token_env or (None if open_to_all else settings.admin_token_env)
    if address.is_loopback and not token_env and not os.environ.get(variable or ""):
        return Access(None, True)  # the gateway's settings, read on a laptop that lacks its secrets
    if variable is None and not open_to_all:
        raise ConfigError(
            f"--listen {address} is not loopback, so others could read the records; pass "
            "--token-env NAME, or --allow-unauthenticated"
        )
    only_the_token = Settings().model_copy(update={"admin_token_env": variable})
    try:
        return Access(load_secrets(only_the_token, os.environ).admin_token, address.is_loopback)
    except ConfigError as error:
        said = str(error).replace("admin_token_env", "--token-env") if token_env else error
        raise ConfigError(said) from None


def _guarded(app: ASGIApp, access: Access) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        is_a_request = scope["type"] == "http"
        instead = await _instead(Request(scope, receive), access) if is_a_request else None
        await (instead or app)(scope, receive, with_headers)

    return guard


async def _instead(request: Request, access: Access) -> Response | None:
    """The guard's own answer, or None if the request may pass."""
    path = request.scope["path"]
    if path == "/healthz":
        return None
    if not access.allows_host(request):
        why = "tailgate listens on loopback here, so open it as localhost or 127.0.0.1\n"
        return Response(why, 403, media_type="text/plain")
    if (request.method, path) == ("POST", "/login"):
        return await _log_in(request, access)
    if (request.method, path) == ("POST", "/logout"):
        response = RedirectResponse("/", 303)
        if COOKIE in request.cookies:  # a form on another site is sent without it
            response.delete_cookie(COOKIE, httponly=True)
        return response
    if access.allows(request) or (path == "/metrics" and access.on_loopback):
        return None
    return _login_form(f"{path}?{request.scope['query_string'].decode('latin-1')}", False)


async def _log_in(request: Request, access: Access) -> Response:
    body = b""
    try:
        async for chunk in request.stream():
            if len(body := body + chunk) > _LONGEST_FORM:
                return Response(status_code=413)
    except ClientDisconnect:
        return Response(status_code=400)
    form = dict(parse_qsl(body.decode("latin-1")))
    if not access.is_token(form.get("token", "")):
        return _login_form(form.get("next", ""), True)
    response = RedirectResponse(_local(form.get("next", "")), 303)
    secure = request.headers.get("x-forwarded-proto", "").lower() == "https"
    response.set_cookie(COOKIE, access.new_session(), SESSION_S, httponly=True, secure=secure)
    return response


def _login_form(wanted: str, refused: bool) -> Response:
    html = render("ui/login.html", next=_local(wanted), refused=refused)
    return HTMLResponse(html, 401, {"www-authenticate": "Bearer"})


def _local(wanted: str) -> str:
    """Only one of our own pages, and without a token that was pasted into its address."""
    if not _LOCAL_PATH.fullmatch(wanted):
        return "/"
    return re.sub(r"(?<=[?&])\w*token=[^&]*&?", "", wanted).rstrip("?&")


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Signals belong to the command, which may have more than this server to stop."""
        return nullcontext()


@asynccontextmanager
async def serving(app: ASGIApp, address: Address, setting: str = "listen") -> AsyncIterator[str]:
    """Serves the app on this event loop meanwhile, and gives its URL. Raises ConfigError."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,  # addresses hold users' names
        server_header=False,
        timeout_graceful_shutdown=_LAST_PAGES_S,
    )
    with bind(address, setting) as listener:
        server = _Server(config)
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{Address(*listener.getsockname()[:2])}"
        finally:
            server.should_exit = True
            await task


def serve_alone(app: FastAPI, address: Address, announce: Callable[[str], None]) -> None:
    """Until SIGINT or SIGTERM."""
    app.add_route("/healthz", healthy)

    async def serve() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with serving(app, address) as url:
            announce(url)
            await stop.wait()

    asyncio.run(serve())


async def healthy(_: Request) -> Response:
    return JSONResponse({"status": "ok"})
