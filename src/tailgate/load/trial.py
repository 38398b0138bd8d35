"""One request before the run: does the target work, and which form of request does it take?"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import perf_counter

import aiohttp

from tailgate.load.api import LoadError, route_url, without_query
from tailgate.load.library_http import library_session
from tailgate.load.target import Target
from tailgate.wire.values import identifier, load, mapping, mappings, word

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
