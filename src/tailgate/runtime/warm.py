"""`tailgate warm`: put prompts into every replica's cache, and verify that they are there.

Each replica gets the requests twice, and is judged from the repeat by the best evidence that it
gives: its cached-token count, else its engine's counters, else the time. A replica is reached
either through a running gateway, which then knows what is warm where, or directly.
"""

import asyncio
import contextlib
import json
import re
import sys
from collections import Counter
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from time import monotonic
from typing import Any, Literal, Protocol
from urllib.parse import urlsplit

from pydantic import TypeAdapter, ValidationError

from tailgate.config import (
    ConfigError,
    PoolSettings,
    Settings,
    Sources,
    host_port,
    load_secrets,
    load_settings,
)
from tailgate.config.files import FiledRequest, read_filed_requests
from tailgate.config.units import Timeout, Url
from tailgate.fleet.discovery import DiscoveryError
from tailgate.fleet.monitor import Fetch, Unreachable, identify, pinning_works
from tailgate.fleet.replica import ENGINES, Endpoint, Server, is_external_pool
from tailgate.fleet.signals import Signals, parse_signals
from tailgate.fleet.supervisor import discovery_source
from tailgate.gateway.upstreams import Upstreams
from tailgate.load.target import local_token
from tailgate.net.client import Client, HttpError, Response
from tailgate.record import Reason, cache_result
from tailgate.text import counted, plain
from tailgate.views.terminal import print_warmed
from tailgate.wire.json_values import load, mapping
from tailgate.wire.request import ANTHROPIC_VERSION, recognise, warming_body

_REPLICAS_AT_ONCE = 64
_PROBE_TIMEOUT_S = 10.0
_COUNTER_LAG_S = 0.2  # from an answer until the engine's counters include it
_SCRAPE_TIMEOUT_S = 4.0  # for the gateway to read those counters
_SCRAPE_POLL_S = 0.4
_LEAST_COUNTED = 0.9  # counters that rose by less than this share of our tokens didn't see them
_LEAST_GAIN_MS = 20.0  # a repeat that gains less may only have been spared a new connection

_FIXES = {
    "pinning_not_allowed": "routing.allow_pinning is false; warm with --upstream or --config",
    "unknown_replica": "the gateway at --url has no such replica; is --admin-url its own?",
    "model_not_found": "the model is unknown; see --model",
    401: "a key is needed; see --api-key-env",
    403: "the key is refused; see --api-key-env",
    404: "the model or the route is unknown; see --model",
}
_FAILURES = {
    Reason.CONNECT_FAILED: "could not connect",
    Reason.TLS_FAILED: "TLS failed; if its certificate is not trusted, set SSL_CERT_FILE",
}


class WarmError(Exception):
    """Its message quotes nothing that a replica sent, which could repeat the prompt."""


@dataclass(frozen=True)
class Plan:
    """The command's flags."""

    file: Path
    sources: Sources
    url: str | None
    admin_url: str | None
    pools: tuple[str, ...]
    model: str | None
    api_key_env: str | None
    admin_token_env: str | None
    timeout: str
    as_json: bool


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


@dataclass(frozen=True)
class Verdict:
    result: Literal["warm", "unverified", "cold", "failed", "skipped"]
    detail: str
    evidence: Literal["cached_tokens", "engine_counters", "timing"] | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    first_ms: float | None = None
    repeat_ms: float | None = None


class Link(Protocol):
    """The way to one replica. Both methods raise WarmError."""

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


async def run_plan(plan: Plan) -> bool:
    """True if no replica is known to have stayed cold. Bad input raises ConfigError."""
    timeout_s = _checked("--timeout", Timeout, plan.timeout)
    requests = read_filed_requests(plan.file)
    if plan.model:
        requests = [replace(r, body=r.body | {"model": plan.model}) for r in requests]
    if plan.sources.upstreams and (plan.url or plan.admin_url):
        raise ConfigError("--upstream goes past the gateway; leave out --url and --admin-url")
    direct = (plan.sources.upstreams or plan.sources.config) and not (plan.url or plan.admin_url)
    async with AsyncExitStack() as stack:
        try:
            targets = await (_direct if direct else _through_gateway)(plan, timeout_s, stack)
            if not targets:
                raise WarmError("there is no replica to warm")
        except WarmError as error:
            print(f"tailgate: {plain(error)}", file=sys.stderr)
            return False
        verdicts = await _warm_all(plan, targets, requests)
    results = Counter(verdict.result for verdict in verdicts)
    ok = not (results["cold"] or results["failed"]) and results["skipped"] < len(verdicts)
    replicas = [
        {"pool": target.pool, "replica": target.replica, **asdict(verdict)}
        for target, verdict in zip(targets, verdicts, strict=True)
    ]
    if plan.as_json:
        print(json.dumps({"ok": ok, "requests": len(requests), "replicas": replicas}, indent=2))
    else:
        print_warmed(replicas)
    return ok


async def _warm_all(
    plan: Plan, targets: list[Target], requests: list[FiledRequest]
) -> list[Verdict]:
    pools = sorted({target.pool for target in targets})
    for name in plan.pools:
        if name not in pools:
            raise ConfigError(
                f"--pool {plain(name)}: has no replica; use {plain(', '.join(pools))}"
            )
    assigned = _assign(targets, requests)
    placed = {id(request) for its_requests in assigned for request in its_requests}
    for request in requests:
        if id(request) not in placed and not plan.pools:
            raise ConfigError(f"{plan.file}, line {request.line}: no pool serves its model")
    skips = [_why_skipped(plan, t, its) for t, its in zip(targets, assigned, strict=True)]
    work = [(t, its) for t, its, skip in zip(targets, assigned, skips, strict=True) if not skip]
    if not plan.as_json:
        what = f"{counted(len(work), 'replica')} with {counted(len(requests), 'request')}"
        print(f"Warming {what}, each sent twice.\n", flush=True)
    room = asyncio.Semaphore(_REPLICAS_AT_ONCE)

    async def in_turn(target: Target, requests: Sequence[FiledRequest]) -> Verdict:
        async with room:
            try:
                return await _warm(target, requests)
            except WarmError as error:
                return Verdict("failed", str(error))

    verdicts = iter(await asyncio.gather(*(in_turn(*each) for each in work)))
    return [Verdict("skipped", skip) if skip else next(verdicts) for skip in skips]


def _assign(
    targets: Sequence[Target], requests: Sequence[FiledRequest]
) -> list[list[FiledRequest]]:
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


def _why_skipped(plan: Plan, target: Target, requests: list[FiledRequest]) -> str | None:
    if plan.pools and target.pool not in plan.pools:
        return "not named by --pool"
    if not requests:
        return "the file has no request for its models"
    if target.is_provider and not (plan.pools or plan.sources.upstreams):
        return f"it counts as a provider; ask with --pool {target.pool}"
    return None


async def _warm(target: Target, requests: Sequence[FiledRequest]) -> Verdict:
    # All requests go once before any is repeated, since the last may push out the first.
    first = [await _send(target, request) for request in requests]
    silent = all(answer.cached_tokens is None for answer in first)
    before = await target.link.counters() if silent else None
    repeat = [await _send(target, request) for request in requests]
    rise = None
    if before and (after := await target.link.counters()):
        rise = Counters(after.hits - before.hits, after.queries - before.queries)
    return judge(first, repeat, rise)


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
    reader = call.dialect.reader(call.options)
    reader.read_body(answer)
    if status != 200 or reader.failed:
        code = mapping(mapping(load(answer)).get("error")).get("code")
        fix = _FIXES.get(str(code)) or _FIXES.get(status)
        problem = f"line {request.line}: status {status if status != 200 else '200 with an error'}"
        raise WarmError(f"{problem}: {fix}" if fix else problem)
    if reader.input_tokens is None and reader.finish_reason is None:
        raise WarmError(f"line {request.line}: the answer is not a model's; check the URL")
    return Answered(request.line, took_ms, reader.input_tokens, reader.cached_tokens)


# Judging a repeat


def judge(first: Sequence[Answered], repeat: Sequence[Answered], rise: Counters | None) -> Verdict:
    tokens = sum(answer.input_tokens or 0 for answer in repeat)
    first_ms, repeat_ms = (round(sum(answer.ms for answer in each), 1) for each in (first, repeat))
    verdict = (
        _by_usage(repeat, tokens) or _by_counters(rise, tokens) or _by_time(first_ms, repeat_ms)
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


def _by_counters(rise: Counters | None, tokens: int) -> Verdict | None:
    """Other clients only add to hits and to misses, so a low count of either is proof."""
    if rise is None or not tokens or rise.hits < 0:
        return None
    saw_ours = rise.queries >= tokens * _LEAST_COUNTED
    seen = f"no cached count; the engine's own counter shows {rise.hits:,} tokens hit"
    if saw_ours and 2 * (rise.queries - rise.hits) <= tokens:
        return Verdict("warm", f"{seen} of {rise.queries:,}", "engine_counters")
    if (saw_ours or not rise.queries) and 2 * rise.hits < tokens:
        return Verdict("cold", f"{seen}, for {tokens:,} sent", "engine_counters")
    return None


def _by_time(first_ms: float, repeat_ms: float) -> Verdict:
    if first_ms >= max(2 * repeat_ms, repeat_ms + _LEAST_GAIN_MS):
        return Verdict("warm", "no cached count; the repeat took under half the time", "timing")
    why = "no cached count, and the repeat was little faster: it was warm before, or caches nothing"
    return Verdict("unverified", why)


# Through a gateway


async def _through_gateway(plan: Plan, timeout_s: float, stack: AsyncExitStack) -> list[Target]:
    settings = load_settings(plan.sources, need_pools=False)
    url = _checked("--url", Url, plan.url).removesuffix("/v1") if plan.url else None
    admin_url = _checked("--admin-url", Url, plan.admin_url) if plan.admin_url else None
    host = urlsplit(url or admin_url or "").hostname
    scheme = "https" if settings.tls else "http"
    url = url or f"{scheme}://{_reachable(host or settings.listen.host, settings.listen.port)}"
    admin = settings.admin_listen
    admin_url = admin_url or f"http://{_reachable(host or admin.host, admin.port)}"
    key = _secret(plan, "--api-key-env", plan.api_key_env)
    token = _secret(plan, "--admin-token-env", plan.admin_token_env or settings.admin_token_env)
    token = token or await local_token(admin_url)
    client = await stack.enter_async_context(Client(url))
    admin_client = await stack.enter_async_context(Client(admin_url))
    return await _Gateway(url, admin_url, key, token, timeout_s, client, admin_client).targets()


def _reachable(host: str, port: int) -> str:
    return host_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


@dataclass(frozen=True, repr=False)
class _Gateway:
    url: str
    admin_url: str
    key: str | None
    admin_token: str | None
    timeout_s: float
    client: Client
    admin_client: Client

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
            asking = self.admin_client.fetch("GET", where, headers=_bearer(self.admin_token))
            answer = await _answer_of(where, asking, _PROBE_TIMEOUT_S)
        except WarmError as error:
            fix = (
                "pass --url and --admin-url, or warm replicas directly with --upstream or --config"
            )
            raise WarmError(f"no gateway at {error}; {fix}") from None
        if answer.status in (401, 403):
            raise WarmError(f"{where} wants the admin token; see --admin-token-env")
        if (pools := mapping(load(answer.body)).get("pools")) is None:
            raise WarmError(f"{self.admin_url} is not a gateway's admin port")
        return pools


@dataclass(frozen=True)
class _Pinned:
    gateway: _Gateway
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
        posting = gateway.client.fetch("POST", gateway.url + route, body, headers)
        answer = await _answer_of(gateway.url, posting, gateway.timeout_s)
        if answer.status == 200 and answer.headers.get("x-tailgate-replica") != self.replica:
            raise WarmError(f"{gateway.url} ignored x-tailgate-replica; is it the gateway?")
        return answer.status, answer.body

    async def counters(self) -> Counters | None:
        """Waits for the gateway's next scrape."""
        began = monotonic() + _COUNTER_LAG_S
        while (now := monotonic()) < began + _SCRAPE_TIMEOUT_S:
            pools = [pool for pool in await self.gateway.pools() if pool["name"] == self.pool]
            found = [r for pool in pools for r in pool["replicas"] if r["name"] == self.replica]
            replica = found[0] if found else {}
            hits, queries = replica.get("prefix_cache_hits"), replica.get("prefix_cache_queries")
            if hits is None or queries is None:
                return None
            if now - replica["signals_age_ms"] / 1000 > began:
                return Counters(hits, queries)
            await asyncio.sleep(_SCRAPE_POLL_S)
        return None


def _bearer(token: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {token}"} if token else {}


async def _answer_of(url: str, call: Awaitable[Response], timeout_s: float) -> Response:
    try:
        async with asyncio.timeout(timeout_s):
            return await call
    except TimeoutError:
        raise WarmError(f"{url}: no answer in time") from None
    except HttpError as error:
        raise WarmError(f"{url}: {_FAILURES.get(error.reason, 'the connection broke')}") from None


# Straight to the replicas, with their pools' keys and TLS


@dataclass(frozen=True)
class _Direct:
    fetch: Fetch
    server: Server
    timeout_s: float
    rank: str | None = None

    async def post(self, route: str, body: bytes) -> tuple[int, bytes]:
        try:
            reply = await self.fetch(self.server, route, self.timeout_s, body, self.rank)
        except Unreachable as error:
            raise WarmError(str(error)) from None
        return reply.status, reply.body

    async def counters(self) -> Counters | None:
        await asyncio.sleep(_COUNTER_LAG_S)
        ranks = await self.signals()
        signals = ranks.get(self.rank or next(iter(ranks), ""))
        if signals is None or signals.prefix_hits is None or signals.prefix_queries is None:
            return None
        return Counters(signals.prefix_hits, signals.prefix_queries)

    async def signals(self) -> dict[str, Signals]:
        """By rank."""
        if self.server.engine in ENGINES:
            with contextlib.suppress(Unreachable):
                page = await self.fetch(self.server, "/metrics", _PROBE_TIMEOUT_S)
                return dict(parse_signals(page.body).ranks)
        return {}


async def _direct(plan: Plan, timeout_s: float, stack: AsyncExitStack) -> list[Target]:
    settings = load_settings(plan.sources)
    pools = [pool for pool in settings.pools if not plan.pools or pool.name in plan.pools]
    if plan.api_key_env:
        _secret(plan, "--api-key-env", plan.api_key_env)
        if len(pools) > 1:
            raise ConfigError("--api-key-env: a key is for one pool; name it with --pool")
        pools = [pool.model_copy(update={"api_key_env": plan.api_key_env}) for pool in pools]
    # Only the keys of the pools to be warmed need be at hand, and none of the gateway's own.
    asked = plan.pools or plan.sources.upstreams
    warmed = [pool for pool in pools if asked or not is_external_pool(pool)]
    secrets = load_secrets(Settings().model_copy(update={"pools": warmed}), plan.sources.environ)
    upstreams = Upstreams(plan.sources.environ)
    upstreams.configure(settings, secrets)
    stack.push_async_callback(upstreams.aclose)
    if not pools:
        known = ", ".join(pool.name for pool in settings.pools)
        raise ConfigError(f"--pool {plain(plan.pools[0])}: is not in the settings; use {known}")
    return await _direct_targets(pools, len(settings.pools) == 1, upstreams.fetch, timeout_s)


async def _direct_targets(
    pools: Sequence[PoolSettings], takes_any_model: bool, fetch: Fetch, timeout_s: float
) -> list[Target]:
    servers = [server for pool in pools for server in await _servers_of(pool)]
    links = await asyncio.gather(*(_links(_Direct(fetch, server, timeout_s)) for server in servers))
    targets = []
    for server, its_links in zip(servers, links, strict=True):
        pool = server.pool
        listed = [model for other in servers if other.pool is pool for model in other.models]
        served = () if takes_any_model else pool.models or listed
        models = list(server.models) or pool.named_models
        for link in its_links:
            name = server.name if link.rank is None else f"{server.name}/{link.rank}"
            targets.append(Target(pool.name, name, link, served, models, server.is_external))
    return targets


async def _servers_of(pool: PoolSettings) -> list[Server]:
    servers = [Server(pool, Endpoint(r.known_as, r.url)) for r in pool.replicas]
    try:
        found = await discovery_source(pool.discovery).list_once() if pool.discovery else []
    except DiscoveryError as error:
        raise WarmError(f"discovery of pool {pool.name} failed: {error}") from None
    return servers + [Server(pool, e, discovered=True) for e in found if not e.terminating]


async def _links(whole: _Direct) -> list[_Direct]:
    """One for each data-parallel rank, since each has its own cache."""
    if not whole.server.is_provider:
        with contextlib.suppress(Unreachable):  # the first request will say so
            await identify(whole.server, whole.fetch, _PROBE_TIMEOUT_S)
            ranks = sorted(await whole.signals())
            if ranks[1:] and await pinning_works(whole.server, ranks, whole.fetch, whole.timeout_s):
                return [replace(whole, rank=rank) for rank in ranks]
    return [whole]


def _checked(flag: str, kind: Any, value: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{flag}: {problem}") from None


def _secret(plan: Plan, flag: str, variable: str | None) -> str | None:
    if variable is None:
        return None
    value = plan.sources.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]+", value):
        raise ConfigError(f"{flag}: must name an environment variable that holds one key")
    return value
