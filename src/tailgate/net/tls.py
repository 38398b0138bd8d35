"""TLS over a connection, for clients and for the data port.

The standard library's `ssl` does all cryptography and verification, and this module only carries
bytes to and from it. The event loops' own TLS reserves 256 KiB for each connection, hides the bytes
that wait beneath it, and reports a connection that was cut like one that was closed.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf
from typing import Any, cast

Bytes = bytes | bytearray | memoryview

# The most that a record holds. OpenSSL's buffers never shrink, so they get no more at a time.
_RECORD_BYTES = 16 * 1024
_RECORDS_PER_TURN = 16  # so that encrypting a large body doesn't hold up other streams
_GOODBYE_S = 3.0  # an idle client in a pool never answers our close_notify


class TlsSocket(asyncio.Protocol, asyncio.Transport):
    """A protocol to the connection beneath it, and a transport to the protocol above.

    That protocol is made once the handshake has succeeded. Its `connection_lost` gets None only if
    the other side has sent close_notify. Without a `server_name`, this is the server's side.
    """

    __slots__ = (
        *("_goodbye", "_incoming", "_input_ended", "_is_full", "_make_protocol", "_outgoing"),
        *("_output_ended", "_protocol", "_ssl", "_unsent", "beneath", "error", "handshake"),
    )
    beneath: asyncio.Transport

    def __init__(
        self,
        context: ssl.SSLContext,
        make_protocol: Callable[[], asyncio.Protocol],
        server_name: str | None = None,
    ) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )
        self._make_protocol = make_protocol
        self._protocol: asyncio.Protocol | None = None
        self._unsent: deque[memoryview] = deque()
        self._is_full = False  # the connection beneath wants no more for now
        self._input_ended = self._output_ended = False
        self._goodbye: asyncio.TimerHandle | None = None
        self.error: Exception | None = None
        # Whether it succeeded. If not, `error` says why.
        self.handshake: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    # What the connection beneath tells us.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.beneath = cast(asyncio.Transport, transport)
        self.data_received(b"")

    def data_received(self, data: bytes) -> None:
        if len(data) <= _RECORD_BYTES:
            plain = self._decrypt(data)
        else:
            plain = b"".join(map(self._decrypt, _records(data)))
        if plain and self._protocol is not None and self._goodbye is None:
            self._protocol.data_received(plain)
        if self._input_ended:
            self._end()

    def pause_writing(self) -> None:
        self._is_full = True
        if self._protocol is not None:
            self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._is_full = False
        if self._protocol is not None:
            self._protocol.resume_writing()
        self._send_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._input_ended:
            self.error = self.error or exc or ConnectionResetError("TLS ended without close_notify")
        protocol, self._protocol, self._output_ended = self._protocol, None, True
        self._unsent.clear()
        if self._goodbye is not None:
            self._goodbye.cancel()
        if protocol is not None:
            protocol.connection_lost(self.error)
        elif not self.handshake.done():
            self.handshake.set_result(False)

    def _decrypt(self, data: Bytes) -> bytes:
        plain, incoming = b"", self._incoming
        if self._input_ended:
            return plain
        incoming.write(data)
        try:
            if self._protocol is None:
                self._shake_hands()
            # Reading until OpenSSL wants more would cost each token an exception.
            while incoming.pending:
                if not (record := self._ssl.read(_RECORD_BYTES)):
                    raise ssl.SSLZeroReturnError
                plain += record
        except ssl.SSLWantReadError:
            self._flush()
            self._send_soon()
        except ssl.SSLZeroReturnError:
            self._input_ended = True
        except ssl.SSLError as error:
            self._input_ended, self.error = True, error.with_traceback(None)
        return plain

    def _shake_hands(self) -> None:
        self._ssl.do_handshake()
        self._flush()
        self._protocol = self._make_protocol()
        self._protocol.connection_made(self)
        if not self.handshake.done():
            self.handshake.set_result(True)

    def _end(self) -> None:
        self._unsent.clear()
        if self.error is None:
            self._notify_of_close()
        else:
            self._flush()  # an alert, which tells the other side why
        self.beneath.close()

    # What the protocol above asks of us.

    def write(self, data: Bytes) -> None:
        taken = 0
        if len(data) <= _RECORD_BYTES and not (self._unsent or self._output_ended):
            try:
                taken = self._ssl.write(data)
                self.beneath.write(self._outgoing.read())
            except ssl.SSLError:
                pass  # `_send` meets it again, and deals with it
        if taken < len(data):
            self._unsent.extend(_records(bytes(data[taken:])))
            self._send(inf)

    def writelines(self, list_of_data: Iterable[Bytes]) -> None:
        """Encrypts them only as the connection takes them, so they must not change."""
        for data in list_of_data:
            self._unsent.extend(_records(data))
        self._send_some()

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        self._notify_of_close()
        self.beneath.write_eof()

    def close(self) -> None:
        """Waits for the other side. A client on uvloop drops what it has yet to read at an EOF."""
        if not self.is_closing():
            self._notify_of_close()
            self.beneath.resume_reading()
            self._goodbye = self.handshake.get_loop().call_later(_GOODBYE_S, self.beneath.close)

    def is_closing(self) -> bool:
        return self._goodbye is not None or self.beneath.is_closing()

    def abort(self) -> None:
        self.beneath.abort()

    def pause_reading(self) -> None:
        self.beneath.pause_reading()

    def resume_reading(self) -> None:
        self.beneath.resume_reading()

    def get_write_buffer_size(self) -> int:
        return self.beneath.get_write_buffer_size() + sum(map(len, self._unsent))

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "sslcontext":
            return self._ssl.context
        return self.beneath.get_extra_info(name, default)

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.Protocol, protocol)

    def _send_soon(self) -> None:
        if self._unsent:
            self.handshake.get_loop().call_soon(self._send_some)

    def _send_some(self) -> None:
        if not self._is_full and self._send(_RECORDS_PER_TURN) and not self._is_full:
            self._send_soon()

    def _send(self, most_records: float) -> bool:
        """False if no more can be sent for now."""
        if self._output_ended or self.is_closing():
            self._unsent.clear()
            return False
        records: list[bytes] = []
        try:
            while self._unsent and len(records) < most_records:
                taken = self._ssl.write(self._unsent[0])
                if rest := self._unsent.popleft()[taken:]:  # a client asked for small records
                    self._unsent.appendleft(rest)
                records.append(self._outgoing.read())
        except ssl.SSLWantReadError:  # a server renegotiates, and we go on once it has
            self.beneath.write(b"".join(records) + self._outgoing.read())
            return False
        except ssl.SSLError as error:
            self.error = self.error or error.with_traceback(None)
            self.abort()
            return False
        self.beneath.write(b"".join(records))
        return True

    def _notify_of_close(self) -> None:
        if self._send(inf):
            with suppress(ssl.SSLError):
                self._ssl.unwrap()
            self._flush()
        self._output_ended = True

    def _flush(self) -> None:
        if self._outgoing.pending and not (self._output_ended or self.is_closing()):
            self.beneath.write(self._outgoing.read())


def _records(data: Bytes) -> list[memoryview]:
    view = memoryview(data)
    return [view[at : at + _RECORD_BYTES] for at in range(0, len(view), _RECORD_BYTES)]
