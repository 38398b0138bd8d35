"""The UI's routes."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tailgate.config import ConfigError
from tailgate.store.errors import StoreError
from tailgate.views.html import render
from tailgate.views.ui.access import Access
from tailgate.views.ui.builder import Builder
from tailgate.views.ui.guard import guarded
from tailgate.views.ui.pages import Pages, UnknownId
from tailgate.views.ui.query import OF_THE_REPORT, Query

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
