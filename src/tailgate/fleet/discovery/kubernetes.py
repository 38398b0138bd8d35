"""Discovery of the pods behind a Kubernetes Service."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from tailgate.fleet.discovery.backoff import Backoff
from tailgate.fleet.discovery.endpoint import DiscoveryError, Endpoint, Publish, Trouble
from tailgate.fleet.discovery.kube_api import REQUEST_TIMEOUT_S, KubeApi
from tailgate.fleet.discovery.pod_labels import PodLabels
from tailgate.fleet.discovery.reporter import Reporter
from tailgate.fleet.discovery.slice_watch import SliceWatch
from tailgate.fleet.discovery.slices import Member, merge_slices

log = logging.getLogger(__name__)

LONGEST_LABEL_PAUSE_S = 300.0  # a permission may be withheld for good, and each try is audited


class KubernetesDiscovery:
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
        members_changed = asyncio.Event()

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
            complete = await labels.fetch_missing(watch.namespace, members or [])
            report()
            return complete

        # Labels have a task of their own, so that a slow read never holds back a pod's departure.
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(watch.run(report))
            tasks.create_task(_repeat_on(members_changed, fetch_labels))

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


async def _repeat_on(trigger: asyncio.Event, attempt: Callable[[], Awaitable[bool]]) -> None:
    """Runs `attempt` each time `trigger` is set, and again after a pause until it succeeds."""
    backoff = Backoff(LONGEST_LABEL_PAUSE_S)
    pause_s: float | None = None
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(pause_s):
                await trigger.wait()
                backoff.reset()
        trigger.clear()
        try:
            succeeded = await attempt()
        except Exception as error:
            log.warning("Reading replica labels failed with %s", type(error).__name__)
            succeeded = False
        pause_s = None if succeeded else backoff.next_pause()
