"""The token that makes a gateway believe `x-tailgate-source`, and where a local user gets it."""

from contextlib import suppress
from dataclasses import replace
from urllib.parse import urljoin, urlsplit

import aiohttp

from tailgate.config import Address
from tailgate.load.api import route_url
from tailgate.load.library_http import library_session
from tailgate.load.target import Target

_TIMEOUT = aiohttp.ClientTimeout(total=10)
COUNTED_AS_REAL = (
    "Without its admin token, the gateway counts this run as real traffic, also in its SLOs. "
    "Name the variable that holds the token with --admin-token-env."
)


async def with_admin_token(target: Target, from_settings: str | None) -> tuple[Target, bool]:
    """Also whether it is a gateway whose token we lack. No other server is sent one unasked."""
    if target.admin_token or (port := await _admin_port(target)) is None:
        return target, False
    token = from_settings
    admin = Address(urlsplit(target.url.strip()).hostname or "", port)
    if token is None and admin.is_loopback:
        token = await local_token(f"http://{admin}")
    return replace(target, admin_token=token), token is None


async def local_token(admin_url: str) -> str | None:
    """A gateway with no token of its own makes one, and tells it on a loopback admin port."""
    with suppress(aiohttp.ClientError, TimeoutError, ValueError, KeyError, TypeError):
        async with (
            library_session({}, None) as session,
            session.get(f"{admin_url}/token", allow_redirects=False, timeout=_TIMEOUT) as answer,
        ):
            return str((await answer.json())["token"])
    return None


async def _admin_port(target: Target) -> int | None:
    """None if the target is no gateway."""
    url = urljoin(route_url(target.url, target.api, "/models"), "../health")
    with suppress(aiohttp.ClientError, TimeoutError, ValueError, KeyError):
        async with (
            library_session({}, target.proxy) as session,
            session.get(url, allow_redirects=False, timeout=_TIMEOUT) as answer,
        ):
            return int(answer.headers["x-tailgate-admin-port"])
    return None
