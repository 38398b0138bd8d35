import threading
import time

from tailgate.telemetry.exporters import Batcher
from tests.support.records import record
from tests.support.waiting import eventually


def closed(batcher, seconds=10):
    batcher.close()
    return batcher.join(time.monotonic() + seconds)


async def test_a_stuck_consumer_costs_a_bounded_queue_and_the_rest_is_counted():
    busy, unstuck, taken = threading.Event(), threading.Event(), []

    def consume(batch):
        busy.set()
        unstuck.wait()
        taken.extend(batch)

    batcher = Batcher("t", consume, capacity=10, batch_size=1)
    batcher.put(0)
    await eventually(busy.is_set)
    for item in range(1, 100):
        batcher.put(item)
    assert not closed(batcher, seconds=0.01)
    unstuck.set()
    assert closed(batcher)
    assert (taken, batcher.dropped) == (list(range(11)), 89)


def test_a_batch_that_fails_is_counted_and_the_next_goes_on():
    taken = []
    batcher = Batcher("t", lambda batch: taken.append(1 / batch[0]), batch_size=1)
    for item in (1, 0, 2):
        batcher.put(item)
    assert closed(batcher)
    assert (taken, batcher.dropped) == ([1, 0.5], 1)


async def test_a_steady_trickle_neither_starves_the_chore_nor_goes_out_item_by_item():
    taken_by_chore, taken = [], []

    def consume(batch):
        taken.extend(batch)
        batcher.put(len(taken))  # as a request that ends meanwhile

    batcher = Batcher(
        "t", consume, interval_s=0.01, chore=lambda: taken_by_chore.append(len(taken))
    )
    batcher.put(0)
    await eventually(lambda: {1, 2, 3} <= set(taken_by_chore))
    assert closed(batcher)


async def test_what_waits_for_a_failing_consumer_is_packed_and_arrives_in_order(monkeypatch):
    monkeypatch.setattr("tailgate.telemetry.exporters._RETRY_AFTER_S", 0.01)
    taken, mended = [], threading.Event()

    def consume(batch):
        if not mended.is_set():
            raise OSError("the disk is full")
        taken.extend(batch)

    batcher = Batcher("t", consume, capacity=200, interval_s=0.01, passing=(OSError,))
    records = [record(request_id=str(number), gaps=[(1.0, 2.0)]) for number in range(250)]
    batcher.put(records[0])
    await eventually(lambda: batcher._batch)
    for item in records[1:101]:
        batcher.put(item)
    await eventually(lambda: len(batcher._parcels) == 3)
    for item in records[101:197]:
        batcher.put(item)
    await eventually(lambda: len(batcher._parcels) == 6)
    for item in records[197:]:
        batcher.put(item)
    mended.set()
    assert closed(batcher)
    assert (taken, batcher.dropped) == (records[:201], 49)
