"""Finding replicas: the addresses of a DNS name, or the pods in a Service's EndpointSlices.

Every source publishes the whole set whenever it changes, and keeps the last one while it fails.
The EndpointSlices come from `kubernetes`, which talks to the API server.
"""

import asyncio
import ipaddress
import logging
import re
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import msgspec
import stamina

from tailgate.config import host_port
from tailgate.fleet.replica import Endpoint

log = logging.getLogger(__name__)

FIRST_PAUSE_S = 0.25
_RETRY_NAME = "tailgate.discovery"

LOOKUP_TIMEOUT_S = 15.0  # of DNS
LONGEST_PAUSE_S = 15.0

# "No such name" is how a headless Service says that it has no ready pod, and pod addresses get
# reused, so it must empty the set. But one stray answer must not take a whole pool down.
ABSENCES_TO_BELIEVE = 3

_ABSENT = {socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)}


Publish = Callable[[list[Endpoint]], None]
Trouble = Callable[[str | None], None]


class DiscoveryError(Exception):
    """Its message names the cause and the fix, and holds no credential."""


class Discovery(Protocol):
    @property
    def destination(self) -> str:
        """What this source connects to."""

    async def list_once(self) -> list[Endpoint]:
        """The current set, or DiscoveryError."""

    async def run(self, publish: Publish, trouble: Trouble) -> None:
        """Until cancelled, publish the whole set, sorted by name, whenever it changes.

        A failure publishes nothing. `trouble` gets a sentence about it, and None once it is over.
        """


# A source reports its trouble once, in words. stamina would add a warning for every retry.
logging.getLogger("stamina").addFilter(
    lambda record: getattr(record, "stamina.callable", None) != _RETRY_NAME
)


async def retry_until_true(
    attempt: Callable[[], Awaitable[bool]], longest_pause_s: float, first_pause_s: float = 0.0
) -> None:
    """The pauses grow, and are jittered so that gateway pods don't retry in step."""
    first_pause_s = max(first_pause_s, FIRST_PAUSE_S)
    async for retry in stamina.retry_context(
        on=DiscoveryError,
        attempts=None,
        timeout=None,
        wait_initial=first_pause_s,
        wait_jitter=first_pause_s,
        wait_max=max(first_pause_s, longest_pause_s),
        name=_RETRY_NAME,
    ):
        with retry:
            if not await attempt():
                raise DiscoveryError


class Reporter:
    """Tells a source's listener about changes only.

    A listener that raises is logged and told again next time, so that discovery goes on.
    """

    def __init__(self, publish: Publish, trouble: Trouble) -> None:
        self._publish = publish
        self._trouble = trouble
        self._endpoints: list[Endpoint] | None = None
        self._problem: str | None = None

    def endpoints(self, endpoints: list[Endpoint]) -> None:
        if endpoints == self._endpoints:
            return
        try:
            self._publish(list(endpoints))
            self._endpoints = endpoints
        except Exception:
            self._endpoints = None
            log.exception("Applying the discovered replicas failed")

    def problem(self, problem: str | None) -> None:
        if problem == self._problem:
            return
        try:
            self._trouble(problem)
            self._problem = problem
        except Exception:
            log.exception("Reporting the state of discovery failed")


class _NameAbsentError(DiscoveryError):
    """The server answered, and the answer is that there is no address."""


class DnsDiscovery:
    """Polls a name that has one address for each replica, such as a headless Service's."""

    def __init__(self, *, name: str, port: int, scheme: str = "http", interval: float = 5.0):
        self._name = name
        self._port = port
        self._scheme = scheme
        self._interval = interval

    @property
    def destination(self) -> str:
        return f"the system's DNS resolver, for {self._name}"

    async def list_once(self) -> list[Endpoint]:
        names = sorted(host_port(address, self._port) for address in await self._resolve())
        return [Endpoint(name, f"{self._scheme}://{name}", uid=name) for name in names]

    async def run(self, publish: Publish, trouble: Trouble) -> None:
        reporter = Reporter(publish, trouble)
        absences = 0

        async def poll() -> bool:
            nonlocal absences
            try:
                endpoints = await self.list_once()
            except DiscoveryError as error:
                absences = absences + 1 if isinstance(error, _NameAbsentError) else 0
                if absences >= ABSENCES_TO_BELIEVE:
                    reporter.endpoints([])
                reporter.problem(str(error))
                return absences > 0  # The resolver works, so there is no need to back off.
            absences = 0
            reporter.endpoints(endpoints)
            reporter.problem(None)
            return True

        while True:
            await retry_until_true(poll, LONGEST_PAUSE_S, self._interval)
            await asyncio.sleep(self._interval)

    async def _resolve(self) -> set[str]:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT_S):
                answers = await loop.getaddrinfo(self._name, None, type=socket.SOCK_STREAM)
        except ValueError:
            raise DiscoveryError(
                f"{self._name!r} is not a valid DNS name. Correct discovery.dns.name."
            ) from None
        except OSError as error:
            if not (isinstance(error, socket.gaierror) and error.errno in _ABSENT):
                raise DiscoveryError(
                    f"The DNS lookup of {self._name} failed ({error.strerror or 'timed out'}). "
                    "Check the DNS server, and that this host may reach it."
                ) from None
            answers = []
        # A dual-stack pod has an address in each family and must not count as two replicas.
        for wanted in (socket.AF_INET, socket.AF_INET6):
            if addresses := {str(found[0]) for family, *_, found in answers if family == wanted}:
                return addresses
        raise _NameAbsentError(
            f"DNS has no address for {self._name}. Check discovery.dns.name, "
            "and that a replica behind it is ready."
        )


class Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""


class Conditions(msgspec.Struct):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class TargetRef(msgspec.Struct):
    kind: str = ""
    name: str = ""
    uid: str = ""


class SliceEndpoint(msgspec.Struct, rename="camel"):
    addresses: list[str] | None = None
    conditions: Conditions | None = None
    target_ref: TargetRef | None = None
    node_name: str | None = None
    zone: str | None = None


class Port(msgspec.Struct):
    name: str | None = None
    port: int | None = None
    protocol: str | None = None


class Slice(msgspec.Struct, rename="camel"):
    """An EndpointSlice, as far as we read it."""

    metadata: Metadata
    address_type: str = "IPv4"
    endpoints: list[SliceEndpoint] | None = None
    ports: list[Port] | None = None


@dataclass(frozen=True, slots=True)
class Member:
    """A pod behind the Service, or a bare address in a slice that someone wrote by hand."""

    name: str
    uid: str
    address: str  # host:port
    is_pod: bool
    terminating: bool
    node: str | None
    zone: str | None


def merge_slices(
    slices: Iterable[Slice], port: str | int | None
) -> tuple[list[Member], str | None]:
    """A Service's pods, sorted by name, and the reason if a slice had to be left out."""
    by_uid: dict[str, Member] = {}
    problem = None
    # The first sighting of a pod gives its address. vLLM listens on IPv4 unless told otherwise.
    for one in sorted(slices, key=lambda s: (s.address_type != "IPv4", s.metadata.name)):
        if not one.endpoints:
            continue
        try:
            number = _choose_port(one.ports or [], port)
        except DiscoveryError as error:
            problem = str(error)
            continue
        for member in _members(one, number):
            first = by_uid.setdefault(member.uid, member)
            if member.terminating:  # A pod can't stop terminating, so the other slice is stale.
                by_uid[member.uid] = replace(first, terminating=True)

    # A StatefulSet's new pod can be listed beside the old one whose name it took.
    by_name: dict[str, Member] = {}
    for member in sorted(by_uid.values(), key=lambda m: (m.name, m.terminating)):
        by_name.setdefault(member.name, member)
    return list(by_name.values()), problem


def _choose_port(ports: list[Port], wanted: str | int | None) -> int:
    offered = {p.name or "": p.port for p in ports if p.port and p.protocol in (None, "TCP")}
    numbers = set(offered.values())
    if wanted is None and len(numbers) == 1:
        return numbers.pop()
    if isinstance(wanted, str) and wanted in offered:
        return offered[wanted]
    # A headless Service need not declare any port.
    if isinstance(wanted, int) and (wanted in numbers or not numbers):
        return wanted

    if not offered:
        raise DiscoveryError(
            "The Service names no TCP port that its pods have. "
            "Set discovery.kubernetes.port to the number that they listen on."
        )
    cause = "several ports" if wanted is None else f"no port {wanted}"
    choices = ", ".join(f"{n} ({name})" if name else str(n) for name, n in sorted(offered.items()))
    raise DiscoveryError(
        f"The Service's pods have {cause}. Set discovery.kubernetes.port to the name or number "
        f"of the one that serves the model: {choices}."
    )


def _members(one: Slice, port: int) -> Iterator[Member]:
    for endpoint in one.endpoints or ():
        state = endpoint.conditions or Conditions()
        # `ready` comes second because publishNotReadyAddresses makes it true for every pod.
        serving = state.ready is not False if state.serving is None else state.serving
        if not (serving or state.terminating):
            continue
        if not endpoint.addresses or not _is_host(endpoint.addresses[0], one.address_type):
            continue
        address = host_port(endpoint.addresses[0], port)
        target = endpoint.target_ref
        pod = target if target and target.kind == "Pod" and target.name else None
        yield Member(
            name=pod.name if pod else address,
            uid=(pod.uid or pod.name) if pod else address,
            address=address,
            is_pod=pod is not None,
            terminating=bool(state.terminating),
            node=endpoint.node_name,
            zone=endpoint.zone,
        )


def _is_host(address: str, address_type: str) -> bool:
    if address_type == "FQDN":
        return re.fullmatch(r"[A-Za-z0-9.-]+", address) is not None
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return False
    return True
