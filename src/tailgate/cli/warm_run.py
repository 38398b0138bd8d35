"""Finds the replicas that `tailgate warm` was asked for, and warms them."""

import json
import re
import ssl
import sys
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
from pydantic import TypeAdapter, ValidationError

from tailgate.cli.warm_direct import direct_targets
from tailgate.config import ConfigError, Settings, Sources, host_port, load_secrets, load_settings
from tailgate.config.request_file import FiledRequest, read_filed_requests
from tailgate.config.units import Timeout, Url
from tailgate.fleet.server import is_external_pool
from tailgate.gateway.upstreams import Upstreams
from tailgate.load.admin_token import local_token
from tailgate.load.warm import Target, WarmError, assign, warm_all
from tailgate.load.warm_evidence import Verdict
from tailgate.load.warm_gateway import GatewayAccess
from tailgate.views.text import counted, plain
from tailgate.views.warming import print_warmed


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
