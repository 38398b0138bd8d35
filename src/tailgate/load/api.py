"""The two styles of API that load is sent to: where their routes are, and how they take a key."""

import re
from typing import Literal
from urllib.parse import SplitResult, urlsplit, urlunsplit

from tailgate.config import ConfigError
from tailgate.wire.anthropic import ANTHROPIC
from tailgate.wire.chat import CHAT
from tailgate.wire.dialect import Dialect

Api = Literal["openai", "anthropic"]

DIALECTS: dict[Api, Dialect] = {"openai": CHAT, "anthropic": ANTHROPIC}
_ROUTES = {"openai": "/chat/completions", "anthropic": "/messages"}


class LoadError(ConfigError):
    """The run can't measure anything. Its message names the cause and the fix."""


def api_named_in(url: str) -> Api | None:
    parts = _split(url)
    path = parts.path.rstrip("/")
    if path.endswith(_ROUTES["openai"]):
        return "openai"
    named = parts.hostname == "api.anthropic.com" or "anthropic" in path.split("/")
    return "anthropic" if named or path.endswith(_ROUTES["anthropic"]) else None


def route_url(url: str, api: Api, route: str | None = None) -> str:
    """Takes a server's address, its base URL or the route itself."""
    parts = _split(url)
    base = parts.path.rstrip("/")
    for known in _ROUTES.values():
        base = base.removesuffix(known)
    if not base or (api == "anthropic" and not base.endswith("/v1")):
        base += "/v1"
    return urlunsplit(parts._replace(path=base + (route or _ROUTES[api]), fragment=""))


def without_query(url: str) -> str:
    """For showing, since a query may hold a key."""
    return url.partition("?")[0]


def request_headers(
    api: Api, run: str, key: str | None, bearer: bool = False, admin_token: str | None = None
) -> dict[str, str]:
    """`bearer` is for engines, which take a key OpenAI's way on Anthropic's route too."""
    headers = {
        "content-type": "application/json",
        "accept-encoding": "identity",  # a compressor would hold tokens back
        "user-agent": "tailgate-load",
        "x-tailgate-source": "load",
        "x-tailgate-run": header_value("The run's name", run),
    }
    if admin_token is not None:
        headers["x-tailgate-admin-token"] = header_value("The admin token", admin_token)
    if api == "anthropic":
        headers["anthropic-version"] = "2023-06-01"
    if key is not None:
        key = header_value("The API key", key)
        as_bearer = bearer or api == "openai"
        headers |= {"authorization": f"Bearer {key}"} if as_bearer else {"x-api-key": key}
    return headers


def header_value(what: str, value: str) -> str:
    if not re.fullmatch(r"[ -~]+", value := value.strip()):
        raise LoadError(f"{what} must be one line of printable ASCII.")
    return value


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url := url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc or not re.fullmatch(r"[!-~]+", url):
        raise LoadError("The URL must look like http://HOST:PORT, with no user name or password.")
    return parts
