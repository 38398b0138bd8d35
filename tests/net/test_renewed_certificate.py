"""The data port's certificate can be renewed without a restart."""

import asyncio
from urllib.parse import urlsplit

from tests.support.tls import Authority


async def test_the_next_handshake_uses_the_new_files(harness, tmp_path):
    old = Authority(tmp_path)
    _, gateway = await harness.pair(tls={"cert": old.cert, "key": old.key}, verify=old.client())
    assert (await gateway.send()).status == 200
    new = Authority(tmp_path)
    port = urlsplit(gateway.url).port
    _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=new.client())
    writer.transport.abort()
    assert (await gateway.send()).status == 200  # on the connection from before
