"""Handing items to a slow or broken consumer without ever making the event loop wait."""

import logging
import pickle
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
log = logging.getLogger(__name__)

_RETRY_AFTER_S = 1.0
_COMPLAIN_EVERY_S = 60.0
_PARCEL = 32  # items; packing more would hold the event loop up


class Batcher(Generic[Item]):
    """A bounded queue and the thread that empties it. Whatever is lost is counted in `dropped`.

    A failed batch is tried again if its error is one of `passing`. `chore` runs between batches.
    Only items of the type `counted` count when lost.
    """

    def __init__(
        self,
        name: str,
        consume: Callable[[Sequence[Item]], None],
        *,
        capacity: int = 20_000,
        batch_size: int = 256,
        interval_s: float = 0.25,
        passing: tuple[type[Exception], ...] = (),
        chore: Callable[[], None] | None = None,
        counted: type = object,
    ) -> None:
        self.name = name
        self._consume = consume
        self._capacity = capacity
        self._batch_size = batch_size
        self._interval_s = interval_s
        self._passing = passing
        self._chore = chore
        self._counted = counted
        self._items: deque[Item] = deque()
        self._batch: list[Item] = []
        self._parcels: deque[bytes] = deque()  # older than `_items`, newer than `_batch`
        self._refused = 0  # each count has one writing thread
        self._failed = 0
        self._quiet_until = 0.0
        self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    @property
    def _waiting(self) -> int:
        return len(self._items) + _PARCEL * len(self._parcels)

    def put(self, item: Item) -> None:
        if self._waiting >= self._capacity:
            self._refused += isinstance(item, self._counted)
            return
        self._items.append(item)
        if len(self._items) == self._batch_size:
            self._wake.set()

    def close(self) -> None:
        """Start the last flush."""
        self._closing = True
        self._wake.set()

    def join(self, deadline: float) -> bool:
        """Wait for the last flush until this `time.monotonic()`. True if the thread has ended."""
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if unsent := self._waiting + len(self._batch):
            log.warning("%s: gave up on %d at exit", self.name, unsent)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while True:
            self._wake.wait(self._interval_s)
            self._wake.clear()
            last_round = self._closing
            flushed = self._flush()
            if last_round:
                return
            if self._chore is not None:
                try:
                    self._chore()
                except Exception as error:
                    self._complain(error)
            if not flushed:
                self._pack()
                time.sleep(_RETRY_AFTER_S)
            elif len(self._items) >= self._batch_size:
                self._wake.set()

    def _flush(self) -> bool:
        """What waits now. Under steady load the queue is never empty after a batch."""
        left = len(self._items)
        while self._batch or self._parcels or left:
            if not self._batch and self._parcels:
                self._batch = pickle.loads(zlib.decompress(self._parcels.popleft()))
            elif not self._batch:
                size = min(self._batch_size, len(self._items))
                left = max(0, left - size)
                self._batch = [self._items.popleft() for _ in range(size)]
            try:
                self._consume(self._batch)
            except Exception as error:
                self._complain(error)
                if isinstance(error, self._passing):
                    return False
                self._failed += sum(isinstance(item, self._counted) for item in self._batch)
            self._batch = []
        return True

    def _pack(self) -> None:
        """As objects, a full queue takes far more memory, which the process then keeps."""
        for _ in range(len(self._items) // _PARCEL):
            items = [self._items.popleft() for _ in range(_PARCEL)]
            self._parcels.append(zlib.compress(pickle.dumps(items), 1))

    def _complain(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _COMPLAIN_EVERY_S
            log.warning("%s: %s (tailgate_dropped_total counts what is lost)", self.name, error)
