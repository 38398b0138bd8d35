"""The two styles of API that load is sent to: where their routes are, and how they take a key.

What load is sent to, and the form of request that it takes.

One request before the run: does the target work, and which form of request does it take?

The token that makes a gateway believe `x-tailgate-source`, and where a local user gets it.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Literal
from urllib.parse import SplitResult, urljoin, urlsplit, urlunsplit

import aiohttp

from tailgate.config import Address, ConfigError
from tailgate.load.http import library_session
from tailgate.wire.anthropic import ANTHROPIC
from tailgate.wire.dialect import Dialect
from tailgate.wire.json_values import Json, identifier, load, mapping, mappings, word
from tailgate.wire.openai import CHAT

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


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str = field(repr=False)
    model: str
    api: Api = "openai"
    key: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    proxy: str | None = field(default=None, repr=False)
    bearer: bool = False
    ignore_eos: bool = False  # makes an engine write all `max_tokens`. Providers reject the field
    ask_for_usage: bool = True
    limit_field: str = "max_tokens"

    def headers(self, run: str) -> dict[str, str]:
        return request_headers(self.api, run, self.key, self.bearer, self.admin_token)

    def settings(self, max_tokens: int) -> Json:
        """All of a request body but its prompt."""
        body: Json = {"model": self.model, "stream": True, self.limit_field: max_tokens}
        if self.api == "openai" and self.ask_for_usage:
            body["stream_options"] = {"include_usage": True}
        if self.ignore_eos:
            body["ignore_eos"] = True
        return body


_ENGINES = ("vllm", "llamacpp", "sglang")  # as `owned_by` in their model lists
_NO_UPSTREAM = ("connect_failed", "connect_timeout", "tls_failed", "proxy_failed", "no_replica")
_LIST_TIMEOUT_S = 10
_MOST_BYTES = 1 << 20
_BUSY_TRIES = 4
_BUSY_PAUSE_S = 0.5
_TOO_LONG = re.compile(rb"context|too long|max_model_len", re.I)
_NO_MODEL = re.compile(rb"model.{0,200}(not exist|not.found)|(unknown|invalid).model", re.I)


@dataclass
class Trial:
    target: Target
    took_s: float = 0.0
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class _Answer:
    status: int
    is_stream: bool
    body: bytes  # never shown: it may quote the prompt or the key


async def try_target(
    target: Target,
    body_for: Callable[[Target], bytes],
    *,
    run: str,
    timeout_s: float,
    api_is_a_guess: bool,
    ignore_eos: bool | None,
) -> Trial:
    """Raises LoadError. Without `ignore_eos`, only a target that says it is an engine gets it."""
    owners = await _listed_models(target, run)
    is_engine = any(owner in _ENGINES for owner in owners.values())
    trial = Trial(replace(target, ignore_eos=is_engine if ignore_eos is None else ignore_eos))
    unlisted = bool(owners) and target.model not in owners
    busy_tries, first_refusal = _BUSY_TRIES, None
    while True:
        started = perf_counter()
        answer = await _post(trial.target, body_for(trial.target), run, timeout_s)
        if answer.status == 200 and answer.is_stream:
            break
        if (answer.status == 429 or answer.status >= 500) and (busy_tries := busy_tries - 1):
            await asyncio.sleep(_BUSY_PAUSE_S)
        elif adapted := _adapted(trial.target, answer):
            trial.target = adapted
        elif answer.status == 404 and api_is_a_guess and not (unlisted or first_refusal):
            first_refusal = _refusal(trial.target, answer, [])
            other = replace(trial.target, api="anthropic" if target.api == "openai" else "openai")
            trial.target = other
        elif answer.status == 404 and first_refusal:
            raise first_refusal
        else:
            raise _refusal(trial.target, answer, list(owners) if unlisted else [])
    trial.took_s = perf_counter() - started
    if unlisted:
        trial.warnings.append(
            f"The target answered for {target.model}, but lists only {_some(list(owners))}."
        )
    return trial


async def _listed_models(target: Target, run: str) -> dict[str, object]:
    """With their owners. Empty if the target doesn't say."""
    with suppress(aiohttp.ClientError, TimeoutError, ValueError):
        headers = replace(target, bearer=target.url.startswith("http:")).headers(run)
        async with (
            asyncio.timeout(_LIST_TIMEOUT_S),
            library_session(headers, target.proxy) as session,
            session.get(route_url(target.url, target.api, "/models"), allow_redirects=False) as got,
        ):
            listing = mapping(load(await _read(got)))
        entries = [] if listing.get("has_more") else mappings(listing.get("data"))
        return {name: e.get("owned_by") for e in entries if (name := identifier(e.get("id")))}
    return {}


async def _post(target: Target, body: bytes, run: str, timeout_s: float) -> _Answer:
    url = route_url(target.url, target.api)
    try:
        async with (
            asyncio.timeout(timeout_s),
            library_session(target.headers(run), target.proxy) as session,
            session.post(url, data=body, allow_redirects=False) as response,
        ):
            is_stream = response.content_type == "text/event-stream"
            return _Answer(response.status, is_stream, await _read(response))
    except aiohttp.ClientSSLError:
        cause = "TLS failed. Check http:// or https://, or name its CA in SSL_CERT_FILE"
    except (aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError):
        cause = "the proxy failed. Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY"
    except (aiohttp.ClientConnectorDNSError, ValueError):
        cause = "its host name is unknown. Check the URL"
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        cause = "the connection was refused or timed out. Check the URL, and that the server runs"
    except TimeoutError:
        cause = f"it gave no answer within the --timeout of {timeout_s:g} s"
    except aiohttp.ClientError:
        cause = "it hung up without an HTTP answer. Check the port, and http:// or https://"
    raise LoadError(f"{without_query(url)} cannot be reached: {cause}.")


async def _read(response: aiohttp.ClientResponse) -> bytes:
    """As much as comes: a stream that breaks off is for the run to count."""
    body = b""
    with suppress(aiohttp.ClientPayloadError):
        while len(body) < _MOST_BYTES and (data := await response.content.readany()):
            body += data
    return body


def _adapted(target: Target, answer: _Answer) -> Target | None:
    if answer.status == 401 and target.api == "anthropic" and target.key and not target.bearer:
        return replace(target, bearer=True)
    if answer.status not in (400, 422):
        return None
    if target.ignore_eos and b"ignore_eos" in answer.body:
        return replace(target, ignore_eos=False)
    if target.api == "openai":
        if target.ask_for_usage and b"stream_options" in answer.body:
            return replace(target, ask_for_usage=False)
        renamed = b"max_completion_tokens" in answer.body and not _TOO_LONG.search(answer.body)
        if renamed and target.limit_field == "max_tokens":
            return replace(target, limit_field="max_completion_tokens")
    return None


def _refusal(target: Target, answer: _Answer, other_models: list[str]) -> LoadError:
    status = answer.status
    code = word(mapping(mapping(load(answer.body)).get("error")).get("code"))
    if status == 401 and b"x-tailgate-admin-token" in answer.body:
        advice = "It refused the admin token. Name the right variable with --admin-token-env."
    elif status in (401, 403):
        given = "It refused the API key." if target.key else "It needs an API key."
        advice = f"{given} Name the variable that holds the key with --api-key-env."
    elif status in (400, 404) and (other_models or _NO_MODEL.search(answer.body)):
        listed = f" It lists {_some(other_models)}." if other_models else ""
        advice = f"It doesn't know the model {target.model}.{listed}"
    elif status in (400, 413) and _TOO_LONG.search(answer.body):
        advice = "The request is too long for the model's context. Lower the token counts."
    elif status == 200:
        advice = "That was not a stream of events. Check the URL."
    elif status == 404 or status < 400:
        advice = "Check the URL and the model's name."
    elif code in _NO_UPSTREAM:
        advice = "The gateway cannot reach a replica; `tailgate check` says why."
    elif status == 429 or status >= 500:
        advice = f"It did so {_BUSY_TRIES} times before any load was sent."
    else:
        advice = "It refused the request; its log should say why."
    named = f" ({code})" if code and code != target.key else ""
    url = without_query(route_url(target.url, target.api))
    return LoadError(f"{url} answered {status}{named}. {advice}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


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
