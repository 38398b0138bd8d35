"""Reaching each replica through a running gateway, which then knows what is warm where."""

import asyncio
from dataclasses import dataclass
from time import monotonic
from typing import Any

import httpx2

from tailgate.load.warm import Target, WarmError
from tailgate.load.warm_evidence import COUNTER_LAG_S, Counters
from tailgate.wire.warming import ANTHROPIC_VERSION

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
