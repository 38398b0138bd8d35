"""Reaching the replicas in the settings without a gateway, with their pools' keys and TLS.

Finds the replicas that `tailgate warm` was asked for, and warms them.
"""

import asyncio
import contextlib
import json
import re
import ssl
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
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
from tailgate.fleet.discovery import DiscoveryError, Endpoint
from tailgate.fleet.monitor import Fetch, Unreachable, identify, pinning_works
from tailgate.fleet.replica import ENGINES, Server, is_external_pool
from tailgate.fleet.signals import Signals, parse_signals
from tailgate.fleet.supervisor import discovery_source
from tailgate.gateway.upstreams import Upstreams
from tailgate.load.target import local_token
from tailgate.load.warm import (
    COUNTER_LAG_S,
    Counters,
    GatewayAccess,
    Target,
    Verdict,
    WarmError,
    assign,
    warm_all,
)
from tailgate.text import counted, plain
from tailgate.views.terminal import print_warmed

_PROBE_WITHIN_S = 10.0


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
        await asyncio.sleep(COUNTER_LAG_S)
        ranks = await self.signals()
        signals = ranks.get(self.rank or next(iter(ranks), ""))
        if signals is None or signals.prefix_hits is None or signals.prefix_queries is None:
            return None
        return Counters(signals.prefix_hits, signals.prefix_queries)

    async def signals(self) -> dict[str, Signals]:
        """By rank."""
        if self.server.engine in ENGINES:
            with contextlib.suppress(Unreachable):
                page = await self.fetch(self.server, "/metrics", _PROBE_WITHIN_S)
                return dict(parse_signals(page.body).ranks)
        return {}


async def direct_targets(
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
            await identify(whole.server, whole.fetch, _PROBE_WITHIN_S)
            ranks = sorted(await whole.signals())
            if ranks[1:] and await pinning_works(whole.server, ranks, whole.fetch, whole.timeout_s):
                return [replace(whole, rank=rank) for rank in ranks]
    return [whole]


@dataclass(frozen=True)
class Plan:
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
        verdicts = await _warm(plan, targets, requests)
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


async def _warm(plan: Plan, targets: list[Target], requests: list[FiledRequest]) -> list[Verdict]:
    pools = sorted({target.pool for target in targets})
    for name in plan.pools:
        if name not in pools:
            raise ConfigError(
                f"--pool {plain(name)}: has no replica; use {plain(', '.join(pools))}"
            )
    assigned = assign(targets, requests)
    placed = {id(request) for its_requests in assigned for request in its_requests}
    for request in requests:
        if id(request) not in placed and not plan.pools:
            raise ConfigError(f"{plan.file}, line {request.line}: no pool serves its model")
    skips = [_why_skipped(plan, t, its) for t, its in zip(targets, assigned, strict=True)]
    work = [(t, its) for t, its, skip in zip(targets, assigned, skips, strict=True) if not skip]
    if not plan.as_json:
        what = f"{counted(len(work), 'replica')} with {counted(len(requests), 'request')}"
        print(f"Warming {what}, each sent twice.\n", flush=True)
    verdicts = iter(await warm_all(work))
    return [Verdict("skipped", skip) if skip else next(verdicts) for skip in skips]


def _why_skipped(plan: Plan, target: Target, requests: list[FiledRequest]) -> str | None:
    if plan.pools and target.pool not in plan.pools:
        return "not named by --pool"
    if not requests:
        return "the file has no request for its models"
    if target.is_provider and not (plan.pools or plan.sources.upstreams):
        return f"it counts as a provider; ask with --pool {target.pool}"
    return None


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
    return await direct_targets(pools, len(settings.pools) == 1, upstreams.fetch, timeout_s)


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
    verify = ssl.create_default_context()
    http = httpx2.AsyncClient(timeout=timeout_s, verify=verify, trust_env=False)
    await stack.enter_async_context(http)
    return await GatewayAccess(http, url, admin_url, key, token).targets()


def _reachable(host: str, port: int) -> str:
    return host_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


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
