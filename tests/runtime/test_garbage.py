import subprocess
import sys

# In a process of its own, since it freezes the heap.
PROGRAM = """
import asyncio, collections, gc, sys, weakref
from tailgate.runtime import process as garbage

class Node:
    pass

async def main():
    garbage._LOOK_AT_HEAP_EVERY_S, full = 0.001, []
    kept = collections.deque(([] for _ in range(2000)), maxlen=2000)
    task = asyncio.create_task(garbage.collect_when_grown())
    await asyncio.sleep(0)
    gc.callbacks.append(lambda phase, what: full.append(phase))
    cycle = Node()
    cycle.itself, alive = cycle, weakref.ref(cycle)
    for _ in range(100):
        kept.extend([[] for _ in range(2000)])
        await asyncio.sleep(0.002)
    del cycle
    print(len(full), alive() is not None)
    grown = [[] for _ in range(sys.getallocatedblocks())]
    while not full:
        await asyncio.sleep(0.002)
    print(alive() is not None)

asyncio.run(main())
"""


def test_renewal_brings_no_collection_and_growth_does():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=60)
    assert done.stdout.split() == [b"0", b"True", b"False"], done.stderr
