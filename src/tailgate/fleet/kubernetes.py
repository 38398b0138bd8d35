"""Following the pods behind a Kubernetes Service, through the API server.

We list the Service's EndpointSlices and then watch them. Labels that slices lack are read once from
each pod and node, where that is permitted. Every failure becomes a sentence that names its fix.
"""

import asyncio
import logging
import os
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlencode

import msgspec

from tailgate.config import host_port
from tailgate.config.units import check_url
from tailgate.fleet.discovery import (
    DiscoveryError,
    Member,
    Metadata,
    Publish,
    Reporter,
    Slice,
    Trouble,
    merge_slices,
    retry_until_true,
)
from tailgate.fleet.replica import Endpoint
from tailgate.net.client import Client, HttpError, Stream
from tailgate.record import Reason

log = logging.getLogger(__name__)

T = TypeVar("T")

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
REQUEST_TIMEOUT_S = 10.0
LARGEST_ANSWER = 64 << 20  # bytes
LONGEST_EVENT = 8 << 20  # bytes; etcd stores no object near this size

WATCH_S = 60  # short, because a connection that died silently is noticed only after this long
RELIST_S = 600.0  # a restored etcd can leave a watch waiting for a version that never comes
STEADY_S = 5.0  # after a watch that lasted this long, the next one needs no pause
LONGEST_PAUSE_S = 10.0

_GPU_KEYS = ("cloud.google.com/gke-accelerator", "nvidia.com/gpu.product")
_REVISION_KEYS = ("pod-template-hash", "controller-revision-hash")

LONGEST_LABEL_PAUSE_S = 300.0  # a permission may be withheld for good, and each try is audited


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
        return quote("/".join(filter(None, (self.api, *scope, self.resource, self.name))))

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
        try:
            url = check_url(self._url)
        except ValueError:
            raise DiscoveryError(
                "discovery.kubernetes.api_url must look like https://HOST:PORT."
            ) from None
        try:
            async with Client(url, tls=await asyncio.to_thread(self._tls_context, url)) as client:
                yield Connection(self, client, url)
        except (HttpError, TimeoutError) as error:
            raise self._unreachable(error) from None

    def authorization(self) -> dict[str, str]:
        if self._token_file is None:
            return {}
        token = _read_text(self._token_file, "the service account's token", "token_file")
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

    def _unreachable(self, error: HttpError | TimeoutError) -> UnreachableError:
        if isinstance(error, TimeoutError):
            cause = "it did not answer in time"
        elif error.reason is Reason.TLS_FAILED:
            return UnreachableError(
                f"Cannot verify the certificate of {self}. Set discovery.kubernetes.ca_file to "
                "the cluster's CA, and use an address that the certificate names."
            )
        elif error.reason is Reason.CONNECT_FAILED:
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
    def __init__(self, api: KubeApi, client: Client, url: str) -> None:
        self._api = api
        self._client = client
        self._url = url

    async def get(self, call: Call, kind: type[T], query: Mapping[str, str] | None = None) -> T:
        url, headers = self._url_of(call, query or {}), self._api.authorization()
        async with asyncio.timeout(REQUEST_TIMEOUT_S):
            response = await self._client.fetch("GET", url, b"", headers, LARGEST_ANSWER)
        if response.status != 200:
            raise self._api.refusal(call, response.status)
        return self.decode(response.body, kind)

    @asynccontextmanager
    async def watch(
        self, call: Call, query: Mapping[str, str], silence_s: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Entered once the server has accepted the watch. Gives its events, one line each."""
        url, headers = self._url_of(call, query), self._api.authorization()
        async with (
            asyncio.timeout(REQUEST_TIMEOUT_S) as accepted,
            self._client.stream("GET", url, headers=headers) as stream,
        ):
            accepted.reschedule(None)
            if stream.status != 200:
                raise self._api.refusal(call, stream.status)
            yield self._lines(stream, silence_s)

    def decode(self, text: bytes | msgspec.Raw, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise self._api.unreadable() from None

    def _url_of(self, call: Call, query: Mapping[str, str]) -> str:
        return f"{self._url}/{call.path}?{urlencode(query)}"

    async def _lines(self, stream: Stream, silence_s: float) -> AsyncIterator[bytes]:
        unfinished = b""
        while (data := await asyncio.wait_for(anext(stream, None), silence_s)) is not None:
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in filter(bytes.strip, lines):
                yield line
            if len(unfinished) > LONGEST_EVENT:
                raise self._api.unreadable()
        if unfinished.strip():
            yield unfinished


def _read_text(path: str | Path, what: str, setting: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise DiscoveryError(
            f"Cannot read {what} from {path} ({error.strerror}). In a pod, set "
            f"automountServiceAccountToken: true; elsewhere, set discovery.kubernetes.{setting}."
        ) from None


class SliceList(msgspec.Struct):
    # No defaults: some other server's JSON must not pass for a Service without pods.
    metadata: Metadata
    items: list[Slice] | None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 500


class SliceWatch:
    """Keeps a copy of one Service's EndpointSlices current."""

    def __init__(self, api: KubeApi, service: str, namespace: str | None) -> None:
        self._api = api
        self._selector = {"labelSelector": f"kubernetes.io/service-name={service}"}
        self._version = ""  # where a watch would resume; empty when a listing is due
        self._listed_at = 0.0
        self.namespace = namespace or ""  # the pod's own is filled in by the first listing
        self.slices: dict[str, Slice] | None = None  # None until then
        self.failure: str | None = None

    async def list_once(self) -> None:
        async with self._api.connect() as connection:
            await self._list(connection)

    async def run(self, changed: Callable[[], None]) -> None:
        """Until cancelled, calls `changed` whenever `slices` or `failure` may have changed."""

        async def follow_steadily() -> bool:
            started = time.monotonic()
            try:
                await self._follow(changed)
            except Exception as error:
                self._note_failure(error)
                changed()
            return time.monotonic() - started >= STEADY_S

        while True:
            await retry_until_true(follow_steadily, LONGEST_PAUSE_S)

    def _note_failure(self, error: Exception) -> None:
        expired = bool(self._version) and isinstance(error, RefusedError) and error.status == 410
        if not isinstance(error, UnreachableError):
            self._version = ""  # an event may have been lost
        if expired:
            log.debug("The watch expired; listing again")
        elif isinstance(error, DiscoveryError):
            self.failure = str(error)
        else:
            self.failure = (
                f"Reading from {self._api} failed with {type(error).__name__}. "
                "Check the settings under discovery.kubernetes."
            )

    async def _follow(self, changed: Callable[[], None]) -> None:
        async with self._api.connect() as connection:
            if not self._version or time.monotonic() - self._listed_at > RELIST_S:
                await self._list(connection)
                changed()
            query = self._selector | {
                "watch": "true",
                "resourceVersion": self._version,
                "allowWatchBookmarks": "true",
                "timeoutSeconds": str(WATCH_S),
            }
            silence_s = WATCH_S + REQUEST_TIMEOUT_S
            async with connection.watch(self._call("watch"), query, silence_s) as lines:
                self.failure = None  # Any sooner, and a Role without `watch` would flap.
                changed()
                async for line in lines:
                    self._apply(connection, connection.decode(line, _Event))
                    changed()

    async def _list(self, connection: Connection) -> None:
        if not self.namespace:
            own = SERVICE_ACCOUNT / "namespace"
            self.namespace = _read_text(own, "this pod's namespace", "namespace")
        listing = await connection.get(self._call("list"), SliceList, self._selector)
        self.slices = {one.metadata.name: one for one in listing.items or ()}
        self._version = listing.metadata.resource_version
        self._listed_at = time.monotonic()

    def _apply(self, connection: Connection, event: _Event) -> None:
        if event.type == "ERROR":  # this is how a 410 usually arrives: inside the 200
            status = connection.decode(event.object, _Status)
            raise self._api.refusal(self._call("watch"), status.code)
        one = connection.decode(event.object, Slice)
        assert self.slices is not None
        if event.type in ("ADDED", "MODIFIED"):
            self.slices[one.metadata.name] = one
        elif event.type == "DELETED":
            self.slices.pop(one.metadata.name, None)
        elif event.type != "BOOKMARK":
            raise self._api.unreadable()
        self._version = one.metadata.resource_version

    def _call(self, verb: str) -> Call:
        return Call(verb, "endpointslices", self.namespace, api="apis/discovery.k8s.io/v1")


class _Labelled(msgspec.Struct):
    labels: dict[str, str] | None = None


class _Spec(msgspec.Struct, rename="camel"):
    node_selector: dict[str, str] | None = None


class _PodOrNode(msgspec.Struct):
    metadata: _Labelled = msgspec.field(default_factory=_Labelled)
    spec: _Spec = msgspec.field(default_factory=_Spec)


class PodLabels:
    """The labels that EndpointSlices don't carry. Without permission, a pod just has fewer."""

    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._fetching = asyncio.Lock()
        self._by_pod_uid: dict[str, dict[str, str]] = {}
        self._by_node: dict[str | None, dict[str, str]] = {}

    def of(self, member: Member) -> dict[str, str]:
        """What is known now. Never waits."""
        placement = {"node": member.node, "zone": member.zone}
        return {
            **{key: value for key, value in placement.items() if value},
            **self._by_node.get(member.node, {}),
            **self._by_pod_uid.get(member.uid, {}),
        }

    async def fetch_missing(self, namespace: str, members: Sequence[Member]) -> bool:
        """Read what isn't known yet, and forget who has left. False: try again later."""
        async with self._fetching:
            self._forget_all_but(members)
            complete = True
            for fetch in (self._fetch_pods, self._fetch_nodes):
                try:
                    await fetch(namespace, members)
                except DiscoveryError as error:  # The rest of this kind would fail the same way.
                    log.debug("Some replica labels are missing: %s", error)
                    complete = False
                except Exception as error:  # Labels must never end discovery.
                    log.warning("Reading replica labels failed with %s", type(error).__name__)
                    complete = False
            return complete

    def _forget_all_but(self, members: Sequence[Member]) -> None:
        uids = {member.uid for member in members}
        nodes = {member.node for member in members}
        self._by_pod_uid = {uid: v for uid, v in self._by_pod_uid.items() if uid in uids}
        self._by_node = {node: v for node, v in self._by_node.items() if node in nodes}

    async def _fetch_pods(self, namespace: str, members: Sequence[Member]) -> None:
        missing = [m for m in members if m.is_pod and m.uid not in self._by_pod_uid]
        if not missing:
            return
        async with self._api.connect() as connection:
            for member in missing:
                pod = await _read(connection, Call("get", "pods", namespace, member.name))
                self._by_pod_uid[member.uid] = {
                    **_first_of("gpu", _GPU_KEYS, pod.spec.node_selector),
                    **_first_of("revision", _REVISION_KEYS, pod.metadata.labels),
                }

    async def _fetch_nodes(self, namespace: str, members: Sequence[Member]) -> None:
        without_gpu = {m.node for m in members if m.node and "gpu" not in self.of(m)}
        missing = without_gpu.difference(self._by_node)
        if not missing:
            return
        async with self._api.connect() as connection:
            for name in sorted(missing):
                node = await _read(connection, Call("get", "nodes", None, name))
                self._by_node[name] = _first_of("gpu", _GPU_KEYS, node.metadata.labels)


async def _read(connection: Connection, call: Call) -> _PodOrNode:
    """An object that is gone or makes no sense has no labels, and isn't asked for again."""
    try:
        return await connection.get(call, _PodOrNode)
    except UnreadableError:
        return _PodOrNode()
    except RefusedError as error:
        if error.status != 404:
            raise
        return _PodOrNode()


def _first_of(label: str, keys: Sequence[str], values: Mapping[str, str] | None) -> dict[str, str]:
    return next(({label: values[key]} for key in keys if values and values.get(key)), {})


class KubernetesDiscovery:
    """The source: a Service's pods, with their labels."""

    def __init__(
        self,
        *,
        service: str,
        namespace: str | None = None,
        port: str | int | None = None,
        scheme: str = "http",
        api_url: str | None = None,
        token_file: str | Path | None = None,
        ca_file: str | Path | None = None,
    ) -> None:
        self._service = service
        self._namespace = namespace
        # Kubernetes allows no port name of digits alone.
        self._port = int(port) if isinstance(port, str) and port.isdecimal() else port
        self._scheme = scheme
        self._api = KubeApi(api_url, token_file, ca_file)

    @property
    def destination(self) -> str:
        return str(self._api)

    async def list_once(self) -> list[Endpoint]:
        watch = SliceWatch(self._api, self._service, self._namespace)
        await watch.list_once()
        members, problem = self._read(watch)
        if members is None or problem:
            raise DiscoveryError(problem)
        labels = PodLabels(self._api)
        with suppress(TimeoutError):
            async with asyncio.timeout(REQUEST_TIMEOUT_S):
                await labels.fetch_missing(watch.namespace, members)
        return self._endpoints(members, labels)

    async def run(self, publish: Publish, trouble: Trouble) -> None:
        reporter = Reporter(publish, trouble)
        watch = SliceWatch(self._api, self._service, self._namespace)
        labels = PodLabels(self._api)
        members: list[Member] | None = None
        members_changed, labels_missing = asyncio.Event(), asyncio.Event()

        def report() -> None:
            nonlocal members
            found, problem = self._read(watch)
            if found is not None and found != members:
                members = found
                members_changed.set()
            if members is not None:
                reporter.endpoints(self._endpoints(members, labels))
            reporter.problem(watch.failure or problem)

        async def fetch_labels() -> bool:
            if not (complete := await labels.fetch_missing(watch.namespace, members or [])):
                labels_missing.set()
            report()
            return complete

        # Labels have tasks of their own, so that a slow read never holds back a pod's departure.
        retry_labels = partial(retry_until_true, fetch_labels, LONGEST_LABEL_PAUSE_S)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(watch.run(report))
            tasks.create_task(_whenever(members_changed, fetch_labels))
            tasks.create_task(_whenever(labels_missing, retry_labels))

    def _read(self, watch: SliceWatch) -> tuple[list[Member] | None, str | None]:
        """The members, or None if they can't be told, and what is wrong, if anything."""
        if watch.slices is None:
            return None, None
        if not watch.slices:  # a Service without pods still has an empty slice
            return [], (
                f"Namespace {watch.namespace} has no EndpointSlice for a Service named "
                f"{self._service}. Check service and namespace under discovery.kubernetes, "
                "and that the Service has a selector."
            )
        members, problem = merge_slices(watch.slices.values(), self._port)
        return (None if problem and not members else members), problem

    def _endpoints(self, members: list[Member], labels: PodLabels) -> list[Endpoint]:
        return [
            Endpoint(m.name, f"{self._scheme}://{m.address}", labels.of(m), m.terminating, m.uid)
            for m in members
        ]


async def _whenever(trigger: asyncio.Event, work: Callable[[], Awaitable[object]]) -> None:
    while await trigger.wait():
        trigger.clear()
        await work()
