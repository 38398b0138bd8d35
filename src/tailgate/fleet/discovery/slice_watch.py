"""Keeps a copy of one Service's EndpointSlices current, by listing and then watching."""

import asyncio
import logging
import time
from collections.abc import Callable

import msgspec

from tailgate.fleet.discovery.backoff import Backoff
from tailgate.fleet.discovery.endpoint import DiscoveryError
from tailgate.fleet.discovery.kube_api import (
    REQUEST_TIMEOUT_S,
    Call,
    Connection,
    KubeApi,
    RefusedError,
    UnreachableError,
    own_namespace,
)
from tailgate.fleet.discovery.slices import Slice, SliceList

log = logging.getLogger(__name__)

WATCH_S = 60  # short, because a connection that died silently is noticed only after this long
RELIST_S = 600.0  # a restored etcd can leave a watch waiting for a version that never comes
STEADY_S = 5.0  # an attempt that lasted this long is no part of a tight loop
LONGEST_PAUSE_S = 10.0


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 500


class SliceWatch:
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
        backoff = Backoff(LONGEST_PAUSE_S)
        while True:
            started = time.monotonic()
            try:
                await self._follow(changed)
            except Exception as error:
                self._note_failure(error)
                changed()
            if time.monotonic() - started >= STEADY_S:
                backoff.reset()
            await asyncio.sleep(backoff.next_pause())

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
                self.failure = None  # only now, or a Role without `watch` would flap
                changed()
                async for line in lines:
                    self._apply(connection, connection.decode(line, _Event))
                    changed()

    async def _list(self, connection: Connection) -> None:
        self.namespace = self.namespace or own_namespace()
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
