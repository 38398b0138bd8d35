import asyncio
import inspect
import socket
import time
from contextlib import ExitStack


async def eventually(check, seconds=15):
    """The first true result of `check`, which may be async."""
    deadline = time.monotonic() + seconds
    while True:
        result = check()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"not within {seconds} s: {inspect.getsource(check)}"
        await asyncio.sleep(0.01)


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def free_port():
    return free_ports(1)[0]
