import asyncio
import contextlib
from collections import Counter

from tests.support.events import chat_body
from tests.support.waiting import eventually

MOST_PER_CLIENT = 3000


def ask(text, tokens=5, stream=True, system=None, **fields):
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": text})
    return chat_body(stream, messages=messages, max_tokens=tokens, ignore_eos=True, **fields)


class Traffic:
    """Clients that each send one request after another."""

    def __init__(self):
        self.received = []
        self.running = True

    @property
    def failed(self):
        return [r for r in self.received if r.status != 200 or r.broken or b'"error"' in r.body]

    def served_by(self, since=0):
        return Counter(r.headers.get("x-tailgate-replica") for r in self.received[since:])

    async def until_served_by(self, *names):
        since = len(self.received)
        await eventually(lambda: set(names) <= set(self.served_by(since)), 30)

    async def go_on(self, requests):
        """Who served the next so many."""
        since = len(self.received)
        await eventually(lambda: len(self.received) >= since + requests, 60)
        return self.served_by(since)


@contextlib.asynccontextmanager
async def traffic(gateway, clients=6, **options):
    load = Traffic()

    async def client(number):
        for turn in range(MOST_PER_CLIENT):
            if not load.running:
                return
            body = ask(f"{number} {turn}", stream=number % 3 != 2, **options)
            load.received.append(await gateway.send(body))
            await asyncio.sleep(0.01)

    tasks = [asyncio.create_task(client(number)) for number in range(clients)]
    try:
        yield load
    finally:
        load.running = False
        await asyncio.gather(*tasks)
