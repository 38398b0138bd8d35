"""TLS and proxies, left to aiohttp: no code of ours stands between a key and the internet."""

import asyncio
from contextlib import ExitStack
from functools import partial
from typing import Any

import aiohttp
from aiohttp.connector import Connection

from tailgate.load.plain_connection import SETTLE_S
from tailgate.load.plain_http import CONNECT_TIMEOUT_S, KEEP_ALIVE_S


class _SettlingConnector(aiohttp.TCPConnector):
    """Reuses a connection only once its server has had the time to close it."""

    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=KEEP_ALIVE_S)
        self._unsettled: set[asyncio.Protocol | None] = set()

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        with ExitStack() as passed_over:  # held, or the pool would offer them again
            connection = await super().connect(*args, **kwargs)
            while connection.protocol in self._unsettled:
                passed_over.callback(connection.release)
                connection = await super().connect(*args, **kwargs)
        connection.add_callback(partial(self._let_settle, connection.protocol))
        return connection

    def _let_settle(self, released: asyncio.Protocol | None) -> None:
        self._unsettled.add(released)
        asyncio.get_running_loop().call_later(SETTLE_S, self._unsettled.discard, released)


def library_session(headers: dict[str, str], proxy: str | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=_SettlingConnector(),
        headers=headers,
        proxy=proxy,
        cookie_jar=aiohttp.DummyCookieJar(),  # a balancer's cookie would pin every request
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
    )
