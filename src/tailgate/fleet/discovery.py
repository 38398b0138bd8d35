"""What every discovery source yields, and the interface that they share.

Growing pauses between attempts, jittered so that gateway pods don't retry in step.

Tells a source's listener about changes only.

Discovery by polling a name that has one address per replica, such as a headless Service.
"""

import asyncio
import logging
import random
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from tailgate.config import host_port


@dataclass(frozen=True, slots=True)
class Endpoint:
    name: str  # unique within one published set
    url: str
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    terminating: bool = False  # takes no new request, but may finish its streams
    uid: str = ""  # changes when another pod takes over the name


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


FIRST_PAUSE_S = 0.25


class Backoff:
    def __init__(self, longest_s: float) -> None:
        self._longest_s = longest_s
        self.reset()

    def reset(self) -> None:
        self._pause_s = FIRST_PAUSE_S

    def next_pause(self) -> float:
        pause_s = min(self._pause_s, self._longest_s)
        self._pause_s = pause_s * 2
        return pause_s * random.uniform(0.5, 1.0)


log = logging.getLogger(__name__)


class Reporter:
    """A listener that raises is logged, and told again next time, so that discovery goes on."""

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


LOOKUP_TIMEOUT_S = 15.0
LONGEST_PAUSE_S = 15.0

# "No such name" is how a headless Service says that it has no ready pod, and pod addresses get
# reused, so it must empty the set. But one stray answer must not take a whole pool down.
ABSENCES_TO_BELIEVE = 3

_ABSENT = {socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)}


class _NameAbsentError(DiscoveryError):
    """The server answered, and the answer is that there is no address."""


class DnsDiscovery:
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
        backoff = Backoff(LONGEST_PAUSE_S)
        absences = 0
        while True:
            pause_s = self._interval
            try:
                endpoints = await self.list_once()
            except _NameAbsentError as error:
                absences += 1
                if absences >= ABSENCES_TO_BELIEVE:
                    reporter.endpoints([])
                reporter.problem(str(error))
            except DiscoveryError as error:
                absences = 0
                reporter.problem(str(error))
                pause_s = max(pause_s, backoff.next_pause())
            else:
                absences = 0
                backoff.reset()
                reporter.endpoints(endpoints)
                reporter.problem(None)
            await asyncio.sleep(pause_s)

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
