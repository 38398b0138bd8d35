"""Requests to the simulator that come at random, whether or not the gateway keeps up."""

import asyncio
from random import Random

from benchmarks.client import Connection
from tailgate.sim.request import word

_ANSWER_TOKENS = (50, 200)
_MOST_OPEN = 1000


class Traffic:
    """Flows within `async with`. Its rate and its `run` label may be changed meanwhile."""

    def __init__(self, route, per_s):
        self.per_s, self.run = per_s, "between"
        self.cut_runs = set()  # in which requests were left out, as so many were open
        self._route, self._random = route, Random(0)
        self._idle, self._open, self._replies = [], set(), []

    async def __aenter__(self):
        self._sending = asyncio.create_task(self._send())
        return self

    async def __aexit__(self, kind, error, traceback):
        self._sending.cancel()
        if error:
            for request in self._open:
                request.cancel()
        failures = await asyncio.gather(*self._open, return_exceptions=True)
        for connection in self._idle:
            connection.close()
        if error:
            return
        for failure in filter(None, failures):
            raise failure
        for reply in self._replies:
            if b"gateway_overloaded" not in b"".join(reply.pieces):
                reply.verify(lambda _, tokens: "".join(map(word, range(tokens))))

    async def _send(self):
        loop = asyncio.get_running_loop()
        due = loop.time()
        while True:
            due += self._random.expovariate(self.per_s)
            await asyncio.sleep(due - loop.time())
            if len(self._open) < _MOST_OPEN:
                self._open.add(asyncio.create_task(self._ask()))
            else:
                self.cut_runs.add(self.run)

    async def _ask(self):
        while self._idle and not self._idle[-1].is_open:
            self._idle.pop()
        connection = self._idle.pop() if self._idle else await Connection.open(self._route.port)
        tokens, label = self._random.randint(*_ANSWER_TOKENS), f"x-tailgate-run: {self.run}\r\n"
        try:
            self._replies.append(await self._route.stream(connection, tokens, label))
        finally:
            self._idle.append(connection)
        self._open.remove(asyncio.current_task())  # one that failed stays, to be found at the end
