"""Whether a replica is warm, from the best evidence that it gave. No I/O.

Sends each replica some requests twice, and judges from the repeat whether it has them cached.

Reaching each replica through a running gateway, which then knows what is warm where.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from time import monotonic
from typing import Any, Literal, Protocol, Self

import httpx2

from tailgate.config.files import FiledRequest
from tailgate.record import cache_result
from tailgate.wire.json_values import load, mapping
from tailgate.wire.request import ANTHROPIC_VERSION, recognise, warming_body

COUNTER_LAG_S = 0.2  # from an answer until the engine's counters include it
_LEAST_GAIN_MS = 20.0  # below this, a new connection explains as much


@dataclass(frozen=True)
class Answered:
    line: int
    ms: float
    input_tokens: int | None
    cached_tokens: int | None


@dataclass(frozen=True)
class Counters:
    """An engine's prefix cache counters, in tokens, over all of its clients."""

    hits: int
    queries: int

    def since(self, before: Self) -> Self:
        return type(self)(self.hits - before.hits, self.queries - before.queries)


@dataclass(frozen=True)
class Verdict:
    result: Literal["warm", "unverified", "cold", "failed", "skipped"]
    detail: str
    evidence: Literal["cached_tokens", "engine_counters", "timing"] | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    first_ms: float | None = None
    repeat_ms: float | None = None


def judge(
    first: Sequence[Answered], repeat: Sequence[Answered], counted: Counters | None
) -> Verdict:
    tokens = sum(answer.input_tokens or 0 for answer in repeat)
    first_ms, repeat_ms = (round(sum(answer.ms for answer in each), 1) for each in (first, repeat))
    verdict = (
        _by_usage(repeat, tokens) or _by_counters(counted, tokens) or _by_time(first_ms, repeat_ms)
    )
    return replace(verdict, input_tokens=tokens or None, first_ms=first_ms, repeat_ms=repeat_ms)


def _by_usage(repeat: Sequence[Answered], tokens: int) -> Verdict | None:
    if not tokens or all(answer.cached_tokens is None for answer in repeat):
        return None
    cached = sum(answer.cached_tokens or 0 for answer in repeat)
    missed = [a for a in repeat if cache_result(a.input_tokens, a.cached_tokens or 0) == "miss"]
    detail = f"{cached:,} of {tokens:,} tokens were cached"
    if missed:
        which = f"line {missed[0].line}" + (f" and {len(missed) - 1} more" if missed[1:] else "")
        detail = f"{which} missed again; {detail}"
    return Verdict("cold" if missed else "warm", detail, "cached_tokens", cached_tokens=cached)


def _by_counters(counted: Counters | None, tokens: int) -> Verdict | None:
    """Other clients only add to hits and to misses, so a low count of either is proof."""
    if counted is None or not tokens or counted.hits < 0:
        return None
    saw_ours = counted.queries >= tokens * 0.9
    seen = f"no cached count; the engine's own counter shows {counted.hits:,} tokens hit"
    if saw_ours and 2 * (counted.queries - counted.hits) <= tokens:
        return Verdict("warm", f"{seen} of {counted.queries:,}", "engine_counters")
    if (saw_ours or not counted.queries) and 2 * counted.hits < tokens:
        return Verdict("cold", f"{seen}, for {tokens:,} sent", "engine_counters")
    return None


def _by_time(first_ms: float, repeat_ms: float) -> Verdict:
    if first_ms >= max(2 * repeat_ms, repeat_ms + _LEAST_GAIN_MS):
        return Verdict("warm", "no cached count; the repeat took under half the time", "timing")
    why = "no cached count, and the repeat was little faster: it was warm before, or caches nothing"
    return Verdict("unverified", why)


_REPLICAS_AT_ONCE = 64
_FIXES = {
    "pinning_not_allowed": "routing.allow_pinning is false; warm with --upstream or --config",
    "unknown_replica": "the gateway at --url has no such replica; is --admin-url its own?",
    "model_not_found": "the model is unknown; see --model",
    401: "a key is needed; see --api-key-env",
    403: "the key is refused; see --api-key-env",
    404: "the model or the route is unknown; see --model",
}


class WarmError(Exception):
    """Its message quotes nothing that a replica sent, which could repeat the prompt."""


class Link(Protocol):
    """The way to one replica. Both raise WarmError."""

    async def post(self, route: str, body: bytes) -> tuple[int, bytes]: ...

    async def counters(self) -> Counters | None: ...


@dataclass(frozen=True)
class Target:
    pool: str
    replica: str
    link: Link
    pool_models: Sequence[str]  # globs; empty for any model
    models: Sequence[str]  # that the replica lists, or else its pool names
    is_provider: bool = False


def assign(targets: Sequence[Target], requests: Sequence[FiledRequest]) -> list[list[FiledRequest]]:
    """For each target, the requests that a gateway could route to it."""
    assigned: list[list[FiledRequest]] = [[] for _ in targets]
    for request in requests:
        chosen = list(enumerate(targets))
        if model := request.body.get("model"):
            claiming = [
                t.pool for t in targets if any(fnmatchcase(model, g) for g in t.pool_models)
            ]
            pool = next(iter(claiming or [t.pool for t in targets if not t.pool_models]), None)
            chosen = [(n, t) for n, t in chosen if t.pool == pool]
            if any(model in target.models for _, target in chosen):
                chosen = [(n, t) for n, t in chosen if model in t.models or not t.models]
        for index, _ in chosen:
            assigned[index].append(request)
    return assigned


async def warm_all(work: Sequence[tuple[Target, Sequence[FiledRequest]]]) -> list[Verdict]:
    room = asyncio.Semaphore(_REPLICAS_AT_ONCE)

    async def in_turn(target: Target, requests: Sequence[FiledRequest]) -> Verdict:
        async with room:
            try:
                return await _warm(target, requests)
            except WarmError as error:
                return Verdict("failed", str(error))

    return await asyncio.gather(*(in_turn(target, requests) for target, requests in work))


async def _warm(target: Target, requests: Sequence[FiledRequest]) -> Verdict:
    # All of them, then all again: the last may have pushed out the first.
    first = [await _send(target, request) for request in requests]
    silent = all(answer.cached_tokens is None for answer in first)
    before = await target.link.counters() if silent else None
    repeat = [await _send(target, request) for request in requests]
    after = await target.link.counters() if before else None
    counted = after.since(before) if before and after else None
    return judge(first, repeat, counted)


async def _send(target: Target, request: FiledRequest) -> Answered:
    body = warming_body(request.route, request.body, next(iter(target.models), None))
    began = monotonic()
    try:
        status, answer = await target.link.post(request.route, body)
    except WarmError as error:
        raise WarmError(f"line {request.line}: {error}") from None
    took_ms = (monotonic() - began) * 1000
    call = recognise("POST", request.route)
    assert call.dialect is not None
    reader = call.dialect.reader(call.asked)
    reader.read_body(answer)
    if status != 200 or reader.failed:
        code = mapping(mapping(load(answer)).get("error")).get("code")
        fix = _FIXES.get(str(code)) or _FIXES.get(status)
        problem = f"line {request.line}: status {status if status != 200 else '200 with an error'}"
        raise WarmError(f"{problem}: {fix}" if fix else problem)
    if reader.input_tokens is None and reader.finish_reason is None:
        raise WarmError(f"line {request.line}: the answer is not a model's; check the URL")
    return Answered(request.line, took_ms, reader.input_tokens, reader.cached_tokens)


_STATUS_WITHIN_S = 10.0
_SCRAPE_WITHIN_S = 4.0


@dataclass(frozen=True, repr=False)
class GatewayAccess:
    http: httpx2.AsyncClient
    url: str
    admin_url: str
    key: str | None
    admin_token: str | None

    async def targets(self) -> list[Target]:
        try:
            pools = await self.pools()
            return [
                Target(
                    pool["name"],
                    replica["name"],
                    _Pinned(self, pool["name"], replica["name"]),
                    pool["models"] if len(pools) > 1 else (),
                    replica.get("models", ()),
                    replica.get("external", replica["engine"] == "provider"),
                )
                for pool in pools
                for replica in pool["replicas"]
                if replica["state"] != "terminating"
            ]
        except (KeyError, TypeError):
            raise WarmError(f"{self.admin_url} is not a gateway's admin port") from None

    async def pools(self) -> Any:
        where = f"{self.admin_url}/status"
        try:
            answer = await self.http.get(
                where, headers=_bearer(self.admin_token), timeout=_STATUS_WITHIN_S
            )
        except httpx2.HTTPError as error:
            fix = (
                "pass --url and --admin-url, or warm replicas directly with --upstream or --config"
            )
            raise WarmError(f"no gateway at {where}: {_why(error)}; {fix}") from None
        if answer.status_code in (401, 403):
            raise WarmError(f"{where} wants the admin token; see --admin-token-env")
        try:
            return answer.json()["pools"]
        except (ValueError, KeyError, TypeError):
            raise WarmError(f"{self.admin_url} is not a gateway's admin port") from None


@dataclass(frozen=True)
class _Pinned:
    gateway: GatewayAccess
    pool: str
    replica: str

    async def post(self, route: str, body: bytes) -> tuple[int, bytes]:
        gateway = self.gateway
        headers = _bearer(gateway.key) | {
            "content-type": "application/json",
            "x-tailgate-replica": self.replica,
            "x-tailgate-source": "warmup",
        }
        if gateway.admin_token:
            headers["x-tailgate-admin-token"] = gateway.admin_token
        if route == "/v1/messages":
            headers["anthropic-version"] = ANTHROPIC_VERSION
        try:
            answer = await gateway.http.post(gateway.url + route, content=body, headers=headers)
        except httpx2.HTTPError as error:
            raise WarmError(f"{gateway.url}: {_why(error)}") from None
        if answer.is_success and answer.headers.get("x-tailgate-replica") != self.replica:
            raise WarmError(f"{gateway.url} ignored x-tailgate-replica; is it the gateway?")
        return answer.status_code, answer.content

    async def counters(self) -> Counters | None:
        """From the gateway's next scrape."""
        began = monotonic() + COUNTER_LAG_S
        while (now := monotonic()) < began + _SCRAPE_WITHIN_S:
            pools = [pool for pool in await self.gateway.pools() if pool["name"] == self.pool]
            found = [r for pool in pools for r in pool["replicas"] if r["name"] == self.replica]
            replica = found[0] if found else {}
            hits, queries = replica.get("prefix_cache_hits"), replica.get("prefix_cache_queries")
            if hits is None or queries is None:
                return None
            if now - replica["signals_age_ms"] / 1000 > began:
                return Counters(hits, queries)
            await asyncio.sleep(0.4)
        return None


def _bearer(token: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {token}"} if token else {}


def _why(error: httpx2.HTTPError) -> str:
    if isinstance(error, httpx2.TimeoutException):
        return "no answer in time"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "its certificate is not trusted; set SSL_CERT_FILE"
    return "could not connect" if isinstance(error, httpx2.ConnectError) else "the connection broke"
