import asyncio
import inspect
import socket
import time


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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
