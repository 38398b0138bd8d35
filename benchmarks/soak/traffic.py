"""Requests at a steady rate, and what each one's client saw."""

import asyncio
import time

from benchmarks.soak import answers
from benchmarks.soak.client import Connection
from benchmarks.soak.plans import Plan

ENDS_WITHIN_S = 30  # well beyond every timeout that the gateway is given
_MOST_OPEN = 150
_MOST_BEHIND_S = 0.05


class Traffic:
    def __init__(self, port, seed, rate):
        self._port, self._seed, self._rate = port, seed, rate
        self.sent = 0
        self.seen = []
        self._open = {}  # from a plan to its connection
        self._idle = []
        self._room = asyncio.Semaphore(_MOST_OPEN)

    async def flow(self, is_done):
        """Returns once `is_done()`, with every request ended and every connection closed."""
        async with asyncio.TaskGroup() as requests:
            due = time.monotonic()
            while not is_done():
                await self._room.acquire()
                requests.create_task(self._send(Plan(self._seed, self.sent)))
                self.sent += 1
                due = max(due + 1 / self._rate, time.monotonic() - _MOST_BEHIND_S)
                await asyncio.sleep(due - time.monotonic())
        while self._idle:
            self._idle.pop().transport.close()

    def replica_in_mid_stream(self, among):
        """One of these that has just begun a long stream, which a fault will therefore hit."""
        for plan, connection in self._open.items():
            got = connection.received
            name = got.headers.get(b"x-tailgate-replica", b"").decode()
            if plan.kind.name == "long_stream" and name in among and len(got.body) < 1500:
                return name
        return None

    async def _send(self, plan):
        began, connection = time.time(), None
        try:
            async with asyncio.timeout(ENDS_WITHIN_S):
                self._open[plan] = connection = await self._connection_for(plan)
                await connection.play(plan)
        except OSError as error:  # TimeoutError is one
            end = "unended" if isinstance(error, TimeoutError) else "cut"
            received = connection.received if connection else answers.Received()
            received.end = end
            if connection:
                connection.transport.abort()
        else:
            received = connection.received
            if not connection.transport.is_closing():
                self._idle.append(connection)
        self._open.pop(plan, None)
        self._room.release()
        self.seen.append(answers.seen(plan, received, began, time.time()))

    async def _connection_for(self, plan):
        small_window = plan.kind.padding > 0
        while self._idle and not small_window:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        return await Connection.open(self._port, small_window)
