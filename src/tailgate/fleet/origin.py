"""Where a replica listens."""

import ipaddress
import re
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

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
    scheme: str
    host: str
    port: int
    authority: str  # for the Host header
    prefix: bytes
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
