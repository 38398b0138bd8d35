"""The gateway's own messages, written from a thread: standard error can block like any pipe."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from tailgate.telemetry.access_log import write_all
from tailgate.telemetry.batcher import Batcher

_STANDARD_ERROR = 2
_FLUSH_DEADLINE_S = 1.0


class _QueueingHandler(logging.Handler):
    def __init__(self, lines: Batcher[str]) -> None:
        super().__init__()
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.put(self.format(record) + "\n")


def _write(lines: Sequence[str]) -> None:
    write_all(_STANDARD_ERROR, "".join(lines).encode(errors="backslashreplace"))


@contextlib.contextmanager
def own_log() -> Iterator[None]:
    lines = Batcher("log", _write, capacity=2000, batch_size=1, interval_s=1.0)
    form = "%(asctime)s %(levelname)s %(name)s: %(message)s"
    logging.basicConfig(format=form, level=logging.WARNING, handlers=[_QueueingHandler(lines)])
    logging.getLogger("tailgate").setLevel(logging.INFO)
    try:
        yield
    finally:
        lines.close()
        lines.join(time.monotonic() + _FLUSH_DEADLINE_S)
