"""Discovery by polling a name that has one address per replica, such as a headless Service."""

import asyncio
import socket

from tailgate.config import host_port
from tailgate.fleet.discovery.backoff import Backoff
from tailgate.fleet.discovery.endpoint import DiscoveryError, Endpoint, Publish, Trouble
from tailgate.fleet.discovery.reporter import Reporter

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
