"""Who may see the pages.

Reports are built one at a time, however often a page is reloaded.

What stands before every page: the checks of `access`, signing in, and security headers.

A page's query string, read as the command line's flags are.

Each page's HTML. They block, and raise ConfigError, StoreError or UnknownId.

The UI's routes.
"""

import asyncio
import hmac
import re
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from functools import partial
from urllib.parse import parse_qsl, urlencode

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailgate.config import ConfigError, Settings
from tailgate.config.units import names_loopback, parse_duration
from tailgate.diagnosis.results import is_made_up
from tailgate.errors import StoreError
from tailgate.report import find
from tailgate.report.build import load_report
from tailgate.report.find import WINDOW, Fingerprinter, find_requests
from tailgate.report.request import inquire, no_such_id, parse_client_ms
from tailgate.store.query import Selection
from tailgate.store.records import RecordStore
from tailgate.times import parse_period, parse_span, parse_zone
from tailgate.views import request as request_words
from tailgate.views.html import render, report_html
from tailgate.views.request import facts_of, outcome_of
from tailgate.views.wording import sentence

COOKIE = "tailgate_session"
SESSION_S = 12 * 3600


@dataclass(frozen=True, repr=False)
class Access:
    token: bytes | None
    on_loopback: bool

    def allows_host(self, request: Request) -> bool:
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


StillThere = Callable[[], Awaitable[bool]]


@dataclass
class _Build:
    readers: list[StillThere] = field(default_factory=list)
    task: asyncio.Task[str | None] = field(init=False)


class Builder:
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


# Each page's own policy, which allows only its style sheet, applies as well.
_HEADERS = [
    (b"content-security-policy", b"script-src 'none'; connect-src 'none'; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]
_LOCAL_PATH = re.compile(r"/(find|explain)?(\?[!-~]*)?")
_LONGEST_FORM = 16_384


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        instead = await _instead_of_a_page(Request(scope, receive), access)
        await (instead or app)(scope, receive, with_headers)

    return guard


async def _instead_of_a_page(request: Request, access: Access) -> Response | None:
    path = request.scope["path"]
    if path == "/healthz":
        return JSONResponse({"status": "ok"})
    if not access.allows_host(request):
        why = "tailgate ui listens on loopback, so open it as localhost or 127.0.0.1\n"
        return Response(why, 403, media_type="text/plain")
    if (request.method, path) == ("POST", "/login"):
        return await _log_in(request, access)
    if not access.allows(request):
        return _login_form(f"{path}?{request.scope['query_string'].decode('latin-1')}", False)
    return None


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
    """Only one of our own pages, and none whose address a token was pasted into."""
    usable = _LOCAL_PATH.fullmatch(wanted) and not re.search(r"[?&]\w*token=", wanted)
    return wanted.rstrip("?") if usable else "/"


NAMES = ("model", "app", "template", "replica", "run")
FILTERS = ("since", "until", *NAMES, "tz")
OF_THE_REPORT = (*FILTERS, "tests", "refresh")
TESTS = {"": None, "with": True, "without": False}
_KNOWN = (*OF_THE_REPORT, "q", "user", "session", "window", "id", "client_ms")
_LONGEST = 512


@dataclass(frozen=True)
class Query:
    given: Mapping[str, str]
    defaults: Mapping[str, str]  # the command's own flags; an empty field overrides one

    def __getitem__(self, name: str) -> str:
        return self.given.get(name, self.defaults.get(name, "")).strip()

    def check(self) -> None:
        for name in self.given:
            if name not in _KNOWN:
                raise ConfigError(f"there is no filter {name[:40]!r}; use {', '.join(FILTERS)}")
            if len(self[name]) > _LONGEST or "\0" in self[name]:
                raise ConfigError(f"{name}: must be text of at most {_LONGEST} characters")
        if self["tests"] not in TESTS:
            raise ConfigError("tests: must be empty, `with` or `without`")

    @property
    def zone(self) -> tzinfo:
        return parse_zone(self["tz"])

    @property
    def filters(self) -> dict[str, str]:
        """Those to carry to another page."""
        return {name: self[name] for name in FILTERS if self[name] != self.defaults.get(name, "")}

    def selection(self, *more: str) -> Selection:
        times = (self["since"] or None, self["until"] or None)
        since, until = parse_period(*times, self.zone, datetime.now(UTC), ("since", "until"))
        equal = {name: self[name] or None for name in (*NAMES, *more)}
        return Selection(since=since, until=until, **equal)

    def link(self, path: str, **more: str) -> str:
        return f"{path}?{urlencode(self.filters | more)}".rstrip("?")

    def link_to(self, any_id: str) -> str:
        return self.link("/explain", id=any_id)


_MOST_FOUND = 50


class UnknownId(Exception):
    pass


@dataclass(frozen=True)
class Pages:
    store: RecordStore
    fingerprint: Fingerprinter
    settings: Settings

    def report(self, query: Query) -> str:
        found = load_report(
            self.store,
            query.selection(),
            query.zone,
            settings=self.settings,
            with_tests=TESTS[query["tests"]],
        )
        return report_html(found, query.link_to, "ui/report.html", query=query)

    def find(self, query: Query) -> str:
        """The search box takes an ID or a time."""
        typed, zone = query["q"], query.zone
        if typed and self.store.by_id(typed):
            return self.explain(Query({**query.filters, "id": typed}, query.defaults))
        try:
            around = parse_span(typed, zone, datetime.now(UTC)) if typed else None
        except ConfigError as error:
            raise UnknownId(f"No record has this ID. As a time: {error}") from None
        try:
            window_s = parse_duration(query["window"] or WINDOW)
        except ValueError as error:
            raise ConfigError(f"window: {error}") from None
        selection, found = query.selection("user", "session"), None
        if around or selection.since or selection.user or selection.session:
            found = find_requests(
                self.store, around, selection, zone, self.fingerprint, window_s, _MOST_FOUND
            )
        return render("ui/find.html", query=query, found=found, clock=find, window=WINDOW)

    def explain(self, query: Query) -> str:
        zone = query.zone
        client_ms = parse_client_ms(query["client_ms"]) if query["client_ms"] else None
        records = self.store.by_id(query["id"])
        if not records:
            raise UnknownId(no_such_id(self.store, query["id"]))
        inquiry = inquire(self.store, records, client_ms)
        return render(
            "ui/request.html",
            query=query,
            zone=zone,
            is_timed=not is_made_up(inquiry.record.started_at),
            inquiry=inquiry,
            waterfall=request_words.waterfall_beside_peers(inquiry),
            facts=facts_of(inquiry.record, zone),
            outcome_of=outcome_of,
            words=request_words,
            sentence=sentence,
            clock=find,
        )


_REFRESH_S = ("30", "300")
_LOOKUPS_AT_ONCE = 2


def ui_app(pages: Pages, access: Access, defaults: Mapping[str, str]) -> ASGIApp:
    """`defaults` are the filters of a page whose query doesn't name them."""
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    builder, lookups = Builder(), asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def answer(request: Request, make: Callable[[Query], Awaitable[str | None]]) -> Response:
        query = Query(request.query_params, defaults)
        page = request.url.path
        try:
            query.check()
            return HTMLResponse(await make(query))
        except ConfigError as error:
            return _message(400, "That can't be used", error, query, page)
        except UnknownId as error:
            return _message(404, "Nothing found", error, query, "/find")
        except StoreError as error:
            return _message(503, "The records can't be read", error, query, page)

    async def look_up(page: Callable[[Query], str], query: Query) -> str:
        async with lookups:
            return await asyncio.to_thread(page, query)

    @app.get("/")
    async def report(request: Request) -> Response:
        async def still_there() -> bool:
            return not await request.is_disconnected()

        async def build(query: Query) -> str | None:
            key = tuple(query[name] for name in OF_THE_REPORT)
            return await builder.page(key, partial(pages.report, query), still_there)

        response = await answer(request, build)
        if request.query_params.get("refresh") in _REFRESH_S:
            response.headers["refresh"] = request.query_params["refresh"]
        return response

    @app.get("/find")
    async def find(request: Request) -> Response:
        return await answer(request, partial(look_up, pages.find))

    @app.get("/explain")
    async def explain(request: Request) -> Response:
        return await answer(request, partial(look_up, pages.explain))

    @app.exception_handler(HTTPException)
    async def no_such_page(_: Request, error: HTTPException) -> Response:
        return _message(error.status_code, "No such page", error.detail, Query({}, defaults), "/")

    return guarded(app, access)


def _message(status: int, title: str, text: object, query: Query, page: str) -> Response:
    html = render("ui/message.html", title=title, text=str(text), query=query, page=page)
    return HTMLResponse(html, status)
