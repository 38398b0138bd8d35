"""Keeping Python's full garbage collections rare: each stops all streams for tens of milliseconds.

Python makes one whenever a quarter of the old objects is new. The prefix index renews itself every
few thousand requests, and leaves no garbage.
"""

import asyncio
import gc
import sys
from time import monotonic

_NEVER = 2**31 - 1
_LOOK_EVERY_S = 1.0
_GROWTH = 1.25
_AT_LEAST_EVERY_S = 600.0  # a few objects can hold much memory


async def collect_when_grown() -> None:
    gc.freeze()  # or each collection walks every imported module
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        while True:
            most_blocks, due = sys.getallocatedblocks() * _GROWTH, monotonic() + _AT_LEAST_EVERY_S
            while sys.getallocatedblocks() <= most_blocks and monotonic() < due:
                await asyncio.sleep(_LOOK_EVERY_S)
            gc.collect()
    finally:
        gc.set_threshold(*thresholds)
