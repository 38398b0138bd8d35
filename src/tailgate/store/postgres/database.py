"""Reaching a PostgreSQL database without ever showing its password."""

import contextlib
import os
import re
import socket
import threading
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tailgate.store.errors import StoreError

Connection = psycopg.Connection[Any]

_CONNECT_S = 5
_LOCK_WAIT = "20s"
# Unless the URL says otherwise. They notice a peer that vanished without a word.
_DEFAULTS = {
    "fallback_application_name": "tailgate",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
_BAD_URL = (
    "records: is no valid PostgreSQL URL; write postgresql://USER@HOST:PORT/DATABASE. Put the "
    "password in PGPASSWORD, or percent-encode its @ / and % (as %40 %2F %25)"
)


class Database:
    def __init__(self, url: str) -> None:
        self._given = _parse(url)
        part = self._part
        user, port = part("user", "PGUSER"), part("port", "PGPORT")
        host = part("host", "PGHOST") or part("hostaddr", "PGHOSTADDR")
        service = part("service", "PGSERVICE")
        self.name = (
            f"postgresql://{user and f'{user}@'}{f'[{host}]' if ':' in host else host}"
            f"{port and f':{port}'}/{part('dbname', 'PGDATABASE')}"
            f"{service and f'?service={service}'}"
        )

    def _part(self, key: str, variable: str) -> str:
        return str(self._given.get(key) or os.environ.get(variable, ""))

    @contextlib.contextmanager
    def connected(self, within_s: int | None = None) -> Iterator[Connection]:
        """In autocommit mode. The server's errors leave the block as StoreError."""
        timeout = within_s or self._part("connect_timeout", "PGCONNECT_TIMEOUT") or _CONNECT_S
        options: dict[str, Any] = _DEFAULTS | self._given
        options |= {"connect_timeout": timeout, "client_encoding": "UTF8"}
        try:
            # Nothing is prepared, so that a pooler in transaction mode works.
            db = psycopg.connect(autocommit=True, prepare_threshold=None, **options)
            with contextlib.closing(db):
                yield db
        except psycopg.Error as error:
            raise StoreError(f"{self.name}: {cause_of(error)}") from None
        except UnicodeError:  # from encoding the host's name
            raise StoreError(_BAD_URL) from None


def cause_of(error: psycopg.Error) -> str:
    """One line, without the detail, which quotes rows."""
    return error.diag.message_primary or " ".join(str(error).partition("\n")[0].split())


def _parse(url: str) -> dict[str, Any]:
    """libpq's own messages quote the URL, and it takes the end of `pass@word` for the host."""
    address = url.strip().partition("://")[2]
    try:
        given = conninfo_to_dict(f"postgresql://{address}")
    except (psycopg.Error, ValueError):
        raise StoreError(_BAD_URL) from None
    host, database, port = (str(given.get(key, "")) for key in ("host", "dbname", "port"))
    if "@" in host + database or not re.fullmatch(r"[\d,]*", port):
        raise StoreError(_BAD_URL)
    return given


@contextlib.contextmanager
def transaction(db: Connection) -> Iterator[None]:
    """Waits for a lock only so long, or each try that we give up on leaves a session waiting."""
    with db.transaction():
        # Not for the session: behind a pooler in transaction mode, that is someone else's next.
        db.execute(f"SET LOCAL lock_timeout = '{_LOCK_WAIT}'")
        yield


@contextlib.contextmanager
def deadline(db: Connection, seconds: float) -> Iterator[None]:
    """Cuts the connection if the block takes longer. A hung server enforces no timeout itself."""
    passed = threading.Event()
    with socket.socket(fileno=os.dup(db.fileno())) as line:

        def cut() -> None:
            passed.set()
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(seconds, cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        except psycopg.OperationalError:
            if passed.is_set():
                raise psycopg.OperationalError(f"no answer within {seconds:g} s") from None
            raise
        finally:
            timer.cancel()
