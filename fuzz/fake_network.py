"""An event loop whose connections are played by the caller, with no socket behind them."""

import asyncio
import functools


class FakeSocket(asyncio.Transport):
    def __init__(self, protocol):
        super().__init__()
        self._protocol = protocol
        self._closing = False
        self.written = b""

    def receive(self, data):
        if not self._closing:
            self._protocol.data_received(data)

    def close(self):
        if not self._closing:
            self._closing = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    abort = close

    def set_protocol(self, protocol):
        self._protocol = protocol

    def is_closing(self):
        return self._closing

    def write(self, data):
        self.written += data

    def get_write_buffer_size(self):
        return 0

    def get_extra_info(self, name, default=None):
        return self if name == "socket" else default

    def getsockname(self):
        return "127.0.0.1", 1

    getpeername = getsockname

    def setsockopt(self, *option):
        pass

    def resume_reading(self):
        pass

    pause_reading = write_eof = resume_reading


class FakeNetwork(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__()
        self.sockets = []

    async def create_connection(self, protocol_factory, *address):
        protocol = protocol_factory()
        self.sockets.append(socket := FakeSocket(protocol))
        protocol.connection_made(socket)
        return socket, protocol


_network = functools.cache(FakeNetwork)


def run(coroutine):
    _network().sockets.clear()
    return _network().run_until_complete(coroutine)
