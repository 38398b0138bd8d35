"""What stands before every page: the checks of `access`, signing in, and security headers."""

import re
from urllib.parse import parse_qsl

from fastapi import Request
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailgate.views.html import render
from tailgate.views.ui.access import COOKIE, SESSION_S, Access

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
