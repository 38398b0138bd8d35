"""How a replica is reached: which certificates to trust, and through which proxy."""

import ipaddress
import ssl
from collections.abc import Mapping
from functools import partial
from urllib.parse import urlsplit

from tailgate.config import PROXY_OF_ENVIRONMENT, Address, ConfigError, UpstreamTls, Watched
from tailgate.fleet.origin import Origin
from tailgate.fleet.server import Server


def client_tls(tls: UpstreamTls | None, pool: str) -> Watched[ssl.SSLContext]:
    tls = tls or UpstreamTls()
    return Watched(partial(_read_tls, tls, pool), (tls.ca, tls.cert, tls.key))


def _read_tls(tls: UpstreamTls, pool: str) -> ssl.SSLContext:
    key = "ca"
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            key = "cert"
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise ConfigError(f"pool {pool}: tls.{key}: {unusable_pem(error)}") from None
    return context


def unusable_pem(error: OSError) -> str:
    cause = getattr(error, "reason", None) or error.strerror
    return f"cannot be used ({cause}); give PEM files, and a matching key with no passphrase"


def proxy_of(server: Server, environ: Mapping[str, str]) -> str | None:
    """The environment's proxy is for providers. Others use one only if their pool names it."""
    named = server.pool.proxy or (PROXY_OF_ENVIRONMENT if server.is_provider else None)
    return proxy_for(server.origin, environ, named) if named or server.is_external else None


def proxy_for(origin: Origin, environ: Mapping[str, str], named: str | None = None) -> str | None:
    """The one that is named. Failing that, the environment's, for what may well be a provider."""
    if named not in (None, PROXY_OF_ENVIRONMENT):
        return named
    is_public = origin.scheme == "https" and not origin.is_local
    return _environments_proxy(origin, environ) if named or is_public else None


def _environments_proxy(origin: Origin, environ: Mapping[str, str]) -> str | None:
    """As `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` say, in either case."""

    def variable(name: str) -> str:
        return (environ.get(name) or environ.get(name.upper(), "")).strip()

    name = f"{origin.scheme}_proxy" if variable(f"{origin.scheme}_proxy") else "all_proxy"
    proxy = variable(name)
    exceptions = variable("no_proxy").lower().replace(",", " ").split()
    if not proxy or any(_covers(entry, origin) for entry in exceptions):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    try:
        parts = urlsplit(proxy)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ConfigError(f"{name.upper()}: must be an http:// or https:// URL")
    # What is addressed to this machine never leaves it.
    return None if _is_loopback(origin.host) and not _is_loopback(parts.hostname) else proxy


def _is_loopback(host: str | None) -> bool:
    return Address(host or "", 0).is_loopback


def without_credentials(proxy: str) -> str:
    parts = urlsplit(proxy)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _covers(entry: str, origin: Origin) -> bool:
    # The standard library's matcher knows no address ranges, which clusters rely on.
    try:
        return ipaddress.ip_address(origin.host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        domain = entry.removesuffix(f":{origin.port}").lstrip("*.").strip("[]")
        return entry == "*" or origin.host == domain or origin.host.endswith(f".{domain}")
