"""Authenticated reads from a Kubernetes API server, with failures put in plain words."""

import asyncio
import os
import re
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx2
import msgspec

from tailgate.config import host_port
from tailgate.fleet.discovery.endpoint import DiscoveryError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
REQUEST_TIMEOUT_S = 10.0
LONGEST_EVENT = 8 << 20  # bytes; etcd stores no object near this size

T = TypeVar("T")


class UnreachableError(DiscoveryError):
    """No answer, or a connection that broke."""


class UnreadableError(DiscoveryError):
    """An answer that is not the object asked for."""


class RefusedError(DiscoveryError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Call:
    """One request, in the terms that RBAC uses for it."""

    verb: str
    resource: str
    namespace: str | None
    name: str | None = None
    api: str = "api/v1"

    @property
    def path(self) -> str:
        scope = ("namespaces", self.namespace) if self.namespace else ()
        return "/".join(part for part in (self.api, *scope, self.resource, self.name) if part)

    def __str__(self) -> str:
        where = f" in namespace {self.namespace}" if self.namespace else ""
        return f"{self.verb} {self.resource}{where}"


class KubeApi:
    """Where the server is and how to sign in. Files are read at each use, since they rotate."""

    def __init__(
        self, url: str | None, token_file: str | Path | None, ca_file: str | Path | None
    ) -> None:
        # The pod's own token is only ever sent to the pod's own cluster.
        if url is None:
            token_file = token_file or SERVICE_ACCOUNT / "token"
            ca_file = ca_file or SERVICE_ACCOUNT / "ca.crt"
            if host := os.environ.get("KUBERNETES_SERVICE_HOST"):
                url = "https://" + host_port(host, os.environ.get("KUBERNETES_SERVICE_PORT", 443))
        self._url = url
        self._token_file = token_file
        self._ca_file = ca_file

    def __str__(self) -> str:
        if self._url is None:
            return "the Kubernetes API server"
        return "the Kubernetes API server at " + re.sub(r"[^/]*@", "", self._url)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator["Connection"]:
        if self._url is None:
            raise DiscoveryError(
                "tailgate is not running in a Kubernetes pod. Outside a cluster, set api_url, "
                "token_file, ca_file and namespace under discovery.kubernetes."
            )
        tls = await asyncio.to_thread(self._tls_context, self._url)
        try:
            # trust_env=False: an egress proxy meant for providers must not see this traffic.
            async with httpx2.AsyncClient(
                base_url=self._url, verify=tls, trust_env=False, timeout=REQUEST_TIMEOUT_S
            ) as client:
                yield Connection(self, client)
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol):
            raise DiscoveryError(
                "discovery.kubernetes.api_url must look like https://HOST:PORT."
            ) from None
        except (httpx2.HTTPError, OSError) as error:
            raise self._unreachable(error) from None

    def authorization(self) -> dict[str, str]:
        if self._token_file is None:
            return {}
        token = _read_text(self._token_file, "the service account's token", "token_file")
        # Checked here because the HTTP client would quote a bad header value in its error.
        if not re.fullmatch(r"[!-~]+", token):
            raise DiscoveryError(
                f"{self._token_file} does not hold a token. Set discovery.kubernetes.token_file "
                "to a file with the token alone, on one line."
            )
        return {"authorization": f"Bearer {token}"}

    def refusal(self, call: Call, status: int) -> RefusedError:
        if status in (401, 403) and self._token_file is None:
            fix = "Set discovery.kubernetes.token_file."
        elif status == 401:
            fix = f"The token in {self._token_file} has expired or is for another cluster."
        elif status == 403:
            fix = (
                f'Give tailgate\'s service account the verb "{call.verb}" on {call.resource} '
                "there, as deploy/rbac.yaml does."
            )
        elif status == 429 or status >= 500:
            fix = "The server is overloaded or restarting; check the control plane if this lasts."
        else:
            fix = "Check service, namespace and api_url under discovery.kubernetes."
        return RefusedError(f"Cannot {call}: {self} answered {status}. {fix}", status)

    def unreadable(self) -> UnreadableError:
        return UnreadableError(
            f"Cannot understand an answer from {self}. Check discovery.kubernetes.api_url, "
            "and any proxy in front of the server."
        )

    def _unreachable(self, error: Exception) -> UnreachableError:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return UnreachableError(
                f"Cannot verify the certificate of {self}. Set discovery.kubernetes.ca_file to "
                "the cluster's CA, and use an address that the certificate names."
            )
        # The error's own text is left out: it can quote what was sent or received.
        if isinstance(error, httpx2.TimeoutException | TimeoutError):
            cause = "it did not answer in time"
        elif isinstance(error, httpx2.ConnectError):
            cause = "no connection could be made"
        else:
            cause = "the connection broke"
        return UnreachableError(
            f"Cannot reach {self}: {cause}. Check that it is up and that no NetworkPolicy or "
            "firewall blocks it."
        )

    def _tls_context(self, url: str) -> ssl.SSLContext:
        # Not create_default_context: from Python 3.13 on it rejects the CAs of older clusters.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._ca_file is not None:
            try:
                context.load_verify_locations(self._ca_file)
            except OSError:
                raise DiscoveryError(
                    f"Cannot read a CA certificate from {self._ca_file}. "
                    "Set discovery.kubernetes.ca_file to the cluster's CA in PEM form."
                ) from None
        elif not url.startswith("http:"):
            context.load_default_certs()
        return context


class Connection:
    def __init__(self, api: KubeApi, client: httpx2.AsyncClient) -> None:
        self._api = api
        self._client = client

    async def get(self, call: Call, kind: type[T], query: Mapping[str, str] | None = None) -> T:
        async with asyncio.timeout(REQUEST_TIMEOUT_S):
            response = await self._client.get(
                call.path, params=query, headers=self._api.authorization()
            )
        self._check(call, response)
        return self.decode(response.content, kind)

    @asynccontextmanager
    async def watch(
        self, call: Call, query: Mapping[str, str], silence_s: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Entered once the server has accepted the watch. Gives its events, one line each."""
        async with self._client.stream(
            "GET",
            call.path,
            params=query,
            headers=self._api.authorization(),
            timeout=httpx2.Timeout(REQUEST_TIMEOUT_S, read=silence_s),
        ) as response:
            self._check(call, response)
            yield self._lines(response)

    def decode(self, text: bytes | msgspec.Raw, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise self._api.unreadable() from None

    def _check(self, call: Call, response: httpx2.Response) -> None:
        if response.status_code != 200:
            raise self._api.refusal(call, response.status_code)

    async def _lines(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        # Not aiter_lines, which also breaks at Unicode separators inside an annotation.
        unfinished = b""
        async for chunk in response.aiter_bytes():
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for line in filter(bytes.strip, lines):
                yield line
            if len(unfinished) > LONGEST_EVENT:
                raise self._api.unreadable()
        if unfinished.strip():
            yield unfinished


def own_namespace() -> str:
    return _read_text(SERVICE_ACCOUNT / "namespace", "this pod's namespace", "namespace")


def _read_text(path: str | Path, what: str, setting: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise DiscoveryError(
            f"Cannot read {what} from {path} ({error.strerror}). In a pod, set "
            f"automountServiceAccountToken: true; elsewhere, set discovery.kubernetes.{setting}."
        ) from None
