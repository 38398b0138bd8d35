"""Where a replica listens."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

_PROVIDERS = (
    (re.compile(r"(.+\.)?api\.openai\.com"), "openai"),
    (re.compile(r"api\.anthropic\.com"), "anthropic"),
    (re.compile(r"generativelanguage\.googleapis\.com"), "gcp.gemini"),
    (re.compile(r"(.+[.-])?aiplatform\.(.+\.)?googleapis\.com"), "gcp.vertex_ai"),
    (re.compile(r".+\.(openai|cognitiveservices|services\.ai)\.azure\.com"), "azure.ai.openai"),
)
_UNVERSIONED_API = re.compile(rb"/(chat/|completions|embeddings|responses|models)")


@dataclass(frozen=True, slots=True)
class Origin:
    scheme: str
    host: str
    port: int
    authority: str  # for the Host header
    prefix: bytes
    ended_in_v1: bool
    provider: str | None  # the GenAI conventions' name for a well-known provider's host

    @classmethod
    def parse(cls, url: str) -> Self:
        parts = urlsplit(url)
        path = parts.path.rstrip("/")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        prefix = path.removesuffix("/v1")
        host = parts.hostname or ""
        provider = next((name for known, name in _PROVIDERS if known.fullmatch(host)), None)
        return cls(
            parts.scheme, host, port, parts.netloc, prefix.encode(), prefix != path, provider
        )

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix.decode()}"

    def path_for(self, client_path: bytes) -> bytes:
        """`/v1` may stand in the replica's URL, the client's, or both."""
        if self.ended_in_v1 and _UNVERSIONED_API.match(client_path):
            return self.prefix + b"/v1" + client_path
        if self.prefix and client_path.startswith(self.prefix + b"/"):
            return client_path
        return self.prefix + client_path

    def relative(self, url: bytes) -> bytes:
        """A URL on this origin as a path of the gateway's; any other as it is."""
        base = str(self).encode()
        return url.removeprefix(base) if re.match(re.escape(base) + rb"/[^/\\]", url) else url
