"""Where a server is, how it is reached, and how a call goes.

A `Transport` sends a request and pushes the response to a `Receiver`, read by read.
"""

import ipaddress
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Protocol
from urllib.parse import urlsplit

from tailgate.config import PROXY_OF_ENVIRONMENT, Address, ConfigError, UpstreamTls, Watched
from tailgate.record import Reason
from tailgate.wire.request import Spliced

Headers = list[tuple[bytes, bytes]]
NOT_IN_HEADERS = bytes([*range(9), *range(10, 32), 127])  # control characters, but for the tab

FAILURES = {
    Reason.CONNECT_FAILED: "the connection was refused, or the name did not resolve",
    Reason.CONNECT_TIMEOUT: "no connection within timeouts.connect",
    Reason.TLS_FAILED: "the TLS handshake failed; check the certificate and the pool's tls.ca",
    Reason.PROXY_FAILED: "the egress proxy refused the connection",
    Reason.RESET: "the connection was closed before the answer was complete",
    Reason.STALE_CONNECTION: "the connection was closed before any answer",
    Reason.BAD_RESPONSE: "the answer was not valid HTTP",
}

_PROVIDERS = (
    (re.compile(r"(.+\.)?api\.openai\.com"), "openai"),
    (re.compile(r"api\.anthropic\.com"), "anthropic"),
    (re.compile(r"generativelanguage\.googleapis\.com"), "gcp.gemini"),
    (re.compile(r"(.+[.-])?aiplatform\.(.+\.)?googleapis\.com"), "gcp.vertex_ai"),
    (re.compile(r".+\.(openai|cognitiveservices|services\.ai)\.azure\.com"), "azure.ai.openai"),
)
_UNVERSIONED_API = re.compile(rb"/(chat/|completions|embeddings|responses|models)")
# The base URL of an OpenAI SDK: it has the API's version in it, or is an Azure deployment.
_SDK_BASE = re.compile(rb"/v\d+((alpha|beta)\d*)?(/|$)|/openai/deployments/")
# What OpenAI's clients put before a route.
_CLIENTS_BASE = re.compile(rb"^(/openai/deployments/[^/]+|(/openai)?/v1)(?=/)")
# Anthropic's and Google's SDKs add their own version to any base.
_OTHER_SDKS = re.compile(rb"/v1/(messages|projects/|publishers/|.+:\w+Contents?$|.+:countTokens$)")
_URLS_CACHED = 4096


@dataclass(frozen=True, slots=True)
class Origin:
    """A server's URL, taken apart."""

    scheme: str
    host: str
    port: int
    authority: str  # for the Host header
    prefix: bytes  # the URL's path, less a final /v1
    ended_in_v1: bool
    query: bytes
    provider: str | None  # the GenAI conventions' name for a well-known provider's host

    @staticmethod
    @lru_cache(_URLS_CACHED)  # Choosing a request's pool looks at every URL in the settings.
    def parse(url: str) -> "Origin":
        parts = urlsplit(url)
        path = parts.path.rstrip("/")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        prefix = path.removesuffix("/v1")
        host = parts.hostname or ""
        provider = next((name for known, name in _PROVIDERS if known.fullmatch(host)), None)
        rest = (prefix.encode(), prefix != path, parts.query.encode(), provider)
        return Origin(parts.scheme, host, port, parts.netloc, *rest)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix.decode()}"

    @property
    def is_local(self) -> bool:
        """On this machine, or at an address that the internet doesn't route."""
        try:
            return not ipaddress.ip_address(self.host).is_global
        except ValueError:
            return self.host == "localhost"

    def path_for(self, client_path: bytes, engine: str = "auto") -> bytes:
        """`/v1` may stand in the replica's URL, the client's, or both.

        A URL's own path is the base that an SDK would be given, where it looks like one or its
        pool's `engine` is `provider`. Otherwise it is where an ingress has mounted an engine.
        """
        if self.ended_in_v1 and _UNVERSIONED_API.match(client_path):
            return self.prefix + b"/v1" + client_path
        if not self.prefix or client_path.startswith(self.prefix + b"/"):
            return client_path
        is_base = engine == "provider" or (engine == "auto" and _SDK_BASE.search(self.prefix))
        if is_base and not self.ended_in_v1 and not _OTHER_SDKS.match(client_path):
            return self.prefix + _CLIENTS_BASE.sub(b"", client_path)
        return self.prefix + client_path

    def target(self, path: bytes, query: bytes = b"") -> bytes:
        """With the URL's own `api-version`, unless the client gave one."""
        if self.query and b"api-version=" not in query:
            query = b"&".join(filter(None, (query, self.query)))
        return path + b"?" + query if query else path

    def relative(self, url: bytes) -> bytes:
        """A URL on this origin as a path of the gateway's; any other as it is."""
        base = str(self).encode()
        return url.removeprefix(base) if re.match(re.escape(base) + rb"/[^/\\]", url) else url


@dataclass(slots=True)
class UpstreamRequest:
    method: str
    target: bytes
    headers: Headers  # complete, with host and content-length
    body: bytes | Spliced
    fresh_connection: bool = False  # opened for this request, and closed after it


class Lane(Protocol):
    """A short cut past the HTTP parser, for reads that begin where a chunk does.

    The transport offers it each read, until it declines one or the transfer is paused.
    """

    def take(self, read: bytes) -> bool:
        """True if the read was whole chunks, and has been dealt with."""


class Receiver(Protocol):
    """Called in this order, and either of the last two ends the call.

    Only `on_sending` can be called before `send` has returned.
    """

    def on_sending(self, reused: bool) -> None: ...
    def on_head(self, status: int, headers: Headers) -> None:
        """Names are in lower case."""

    def on_body(self, data: bytes, last: bool = False) -> Lane | None:
        """`last` promises that `on_end` follows at once."""

    def on_end(self) -> None: ...
    def on_error(self, reason: Reason) -> None: ...


class Transfer(Protocol):
    """A call under way."""

    os_error: OSError | None  # why no connection was made, if the system said

    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def close(self) -> None:
        """Drop the connection unless the response is complete. The receiver hears no more."""


class Transport(Protocol):
    def send(self, request: UpstreamRequest, receiver: Receiver) -> Transfer: ...
    def expect(self, requests: int) -> None:
        """Opens connections for requests that are about to be due."""

    async def aclose(self) -> None: ...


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


def proxy_for(origin: Origin, environ: Mapping[str, str], named: str | None = None) -> str | None:
    """The named proxy. Without one, the environment's if the server may be a provider."""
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
