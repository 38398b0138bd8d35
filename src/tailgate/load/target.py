"""What load is sent to, and the form of request that it takes.

Targets differ in their route, their key's header and the fields that they accept. Rather than ask
the user, one trial request goes before the run, and is changed until the target takes it.
"""

import asyncio
import re
import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from time import perf_counter
from typing import Literal
from urllib.parse import SplitResult, urljoin, urlsplit, urlunsplit

from tailgate.config import Address, ConfigError
from tailgate.net.client import Client, HttpError, Response, Stream
from tailgate.net.transport import Transport, UpstreamRequest
from tailgate.record import Reason
from tailgate.wire.json_values import Json, identifier, load, mapping, mappings, word
from tailgate.wire.request import ANTHROPIC_VERSION

Api = Literal["openai", "anthropic"]

CONNECT_TIMEOUT_S = 10.0
_ROUTES = {"openai": "/chat/completions", "anthropic": "/messages"}
# llama.cpp promises to keep a connection, and closes it just after a stream. Waiting for that is
# safer than sending again, which would hide a target that really drops requests.
_SETTLE_S = 0.25
_LOOKUP_TIMEOUT_S = 10.0  # for the model list, the health page and the admin token
_MOST_TRIAL_BYTES = 1 << 20
_MOST_NAMES_SHOWN = 5
_BUSY_TRIES = 4
_BUSY_PAUSE_S = 0.5
_ENGINES = ("vllm", "llamacpp", "sglang")  # as `owned_by` in their model lists
_NO_UPSTREAM = ("connect_failed", "connect_timeout", "tls_failed", "proxy_failed", "no_replica")
_TOO_LONG = re.compile(rb"context|too long|max_model_len", re.I)
_NO_MODEL = re.compile(rb"model.{0,200}(not exist|not.found)|(unknown|invalid).model", re.I)

# Reading the system's authorities takes tens of milliseconds, which a run must not spend twice.
_system_tls = cache(ssl.create_default_context)


class LoadError(ConfigError):
    """The run can't measure anything. Its message names the cause and the fix."""


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str = field(repr=False)  # a server's address, its base URL or the route itself
    model: str = ""
    api: Api = "openai"
    key: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    proxy: str | None = field(default=None, repr=False)
    bearer: bool = False  # engines take a key OpenAI's way on Anthropic's route too
    ignore_eos: bool = False  # makes an engine write all `max_tokens`; providers reject it
    ask_for_usage: bool = True
    limit_field: str = "max_tokens"

    def route_url(self, route: str | None = None) -> str:
        """The URL that requests go to, or that of another `route` of the same API."""
        parts = _split(self.url)
        base = parts.path.rstrip("/")
        for known in _ROUTES.values():
            base = base.removesuffix(known)
        if not base or (self.api == "anthropic" and not base.endswith("/v1")):
            base += "/v1"
        return urlunsplit(parts._replace(path=base + (route or _ROUTES[self.api]), fragment=""))

    @property
    def shown_url(self) -> str:
        """It has no query, since that may hold a key."""
        return self.route_url().partition("?")[0]

    def headers(self, run: str) -> dict[str, str]:
        headers = {
            "content-type": "application/json",
            "accept-encoding": "identity",  # a compressor would hold tokens back
            "user-agent": "tailgate-load",
            "x-tailgate-source": "load",
            "x-tailgate-run": _header_value("The run's name", run),
        }
        if self.admin_token is not None:
            headers["x-tailgate-admin-token"] = _header_value("The admin token", self.admin_token)
        if self.api == "anthropic":
            headers["anthropic-version"] = ANTHROPIC_VERSION
        if self.key is not None:
            key = _header_value("The API key", self.key)
            as_bearer = self.bearer or self.api == "openai"
            headers |= {"authorization": f"Bearer {key}"} if as_bearer else {"x-api-key": key}
        return headers

    def settings(self, max_tokens: int) -> Json:
        """All of a request body but its prompt."""
        body: Json = {"model": self.model, "stream": True, self.limit_field: max_tokens}
        if self.api == "openai" and self.ask_for_usage:
            body["stream_options"] = {"include_usage": True}
        if self.ignore_eos:
            body["ignore_eos"] = True
        return body

    def client(self, headers: dict[str, str]) -> Client:
        url = self.route_url()
        tls = _system_tls() if self.proxy or url.startswith("https:") else None
        # A name may stand for several replicas, so connections are spread over its addresses.
        return Client(
            url,
            headers=headers,
            tls=tls,
            proxy=self.proxy,
            settle_s=_SETTLE_S,
            spread=True,
        )


def api_named_in(url: str) -> Api | None:
    """The style that the URL shows, if any."""
    parts = _split(url)
    path = parts.path.rstrip("/")
    if path.endswith(_ROUTES["openai"]):
        return "openai"
    named = parts.hostname == "api.anthropic.com" or "anthropic" in path.split("/")
    return "anthropic" if named or path.endswith(_ROUTES["anthropic"]) else None


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url := url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc or not re.fullmatch(r"[!-~]+", url):
        raise LoadError("The URL must look like http://HOST:PORT, with no user name or password.")
    return parts


def _header_value(what: str, value: str) -> str:
    if not re.fullmatch(r"[ -~]+", value := value.strip()):
        raise LoadError(f"{what} must be one line of printable ASCII.")
    return value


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
    """Each model with its owner. Empty if the target doesn't say."""
    headers = replace(target, bearer=target.url.startswith("http:")).headers(run)
    response = await _look_up(target.client(headers), target.route_url("/models"))
    listing = mapping(load(response.body if response else None))
    entries = [] if listing.get("has_more") else mappings(listing.get("data"))
    return {name: e.get("owned_by") for e in entries if (name := identifier(e.get("id")))}


async def _look_up(client: Client, url: str) -> Response | None:
    """A GET that a run can do without."""
    with suppress(HttpError, TimeoutError):
        async with client, asyncio.timeout(_LOOKUP_TIMEOUT_S):
            return await client.fetch("GET", url)
    return None


class _TrialStream(Stream):
    """Waits long for an answer, but not for a connection."""

    def __init__(self, transport: Transport, request: UpstreamRequest) -> None:
        loop = asyncio.get_running_loop()
        self._connecting = loop.call_later(CONNECT_TIMEOUT_S, self.on_error, Reason.CONNECT_TIMEOUT)
        super().__init__(transport, request)

    def on_sending(self, reused: bool) -> None:
        self._connecting.cancel()


async def _post(target: Target, body: bytes, run: str, timeout_s: float) -> _Answer:
    client = target.client(target.headers(run))
    request = client.request("POST", target.route_url(), body)
    try:
        async with (
            client,
            asyncio.timeout(timeout_s),
            _TrialStream(client.transport, request) as stream,
        ):
            received = b""
            with suppress(HttpError):  # a stream that breaks off is for the run to count
                while len(received) < _MOST_TRIAL_BYTES and (data := await anext(stream, b"")):
                    received += data
        return _Answer(stream.status, is_event_stream(stream.headers), received)
    except TimeoutError:
        cause = f"it gave no answer within the --timeout of {timeout_s:g} s"
    except HttpError as error:
        cause = _why_unreachable(target, error)
    raise LoadError(f"{target.shown_url} cannot be reached: {cause}.")


def is_event_stream(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").lower().startswith("text/event-stream")


def _why_unreachable(target: Target, error: HttpError) -> str:
    if error.reason in (Reason.RESET, Reason.BAD_RESPONSE):
        return "it hung up without an HTTP answer. Check the port, and http:// or https://"
    if error.reason is Reason.TLS_FAILED:
        return "TLS failed. Check http:// or https://, or name its CA in SSL_CERT_FILE"
    if target.proxy:
        return "the proxy failed. Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY"
    if isinstance(error.os_error, socket.gaierror):
        return "its host name is unknown. Check the URL"
    return "the connection was refused or timed out. Check the URL, and that the server runs"


def _adapted(target: Target, answer: _Answer) -> Target | None:
    """The target with what its refusal complains of changed, or None if that is not known."""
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
    return LoadError(f"{target.shown_url} answered {status}{named}. {advice}")


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


async def with_admin_token(target: Target, from_settings: str | None) -> tuple[Target, bool]:
    """The target with its admin token, and whether it is a gateway whose token we lack.

    A gateway believes `x-tailgate-source` only with that token. No other server gets it unasked.
    """
    if target.admin_token or (port := await _admin_port(target)) is None:
        return target, False
    token = from_settings
    admin = Address(urlsplit(target.url.strip()).hostname or "", port)
    if token is None and admin.is_loopback:
        token = await local_token(f"http://{admin}")
    return replace(target, admin_token=token), token is None


async def _admin_port(target: Target) -> int | None:
    """None if the target is no gateway."""
    health = await _look_up(target.client({}), urljoin(target.route_url("/models"), "../health"))
    port = health.headers.get("x-tailgate-admin-port", "") if health else ""
    return int(port) if port.isdecimal() else None


async def local_token(admin_url: str) -> str | None:
    """A gateway with no token of its own makes one, and tells it on a loopback admin port."""
    response = await _look_up(Client(admin_url), f"{admin_url}/token")
    token = mapping(load(response.body if response else None)).get("token")
    return token if isinstance(token, str) else None
