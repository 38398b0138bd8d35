"""Collecting garbage only when the heap has grown: a collection stops every stream.

Python would take some milliseconds many times a second, and tens of them every few thousand
requests, all to find nothing. A request leaves no reference cycle.
"""

import asyncio
import gc
import sys
from time import monotonic

_LOOK_EVERY_S = 1.0
_GROWTH = 1.25
_AT_LEAST_EVERY_S = 600.0  # a few objects can hold much memory


async def collect_when_grown() -> None:
    gc.freeze()  # or each collection walks every imported module
    gc.disable()
    try:
        while True:
            most_blocks, due = sys.getallocatedblocks() * _GROWTH, monotonic() + _AT_LEAST_EVERY_S
            while sys.getallocatedblocks() <= most_blocks and monotonic() < due:
                await asyncio.sleep(_LOOK_EVERY_S)
            gc.collect()
    finally:
        gc.enable()
