"""Reading a large body and fingerprinting its prompt, while every stream goes on."""

import asyncio
from collections import defaultdict
from time import monotonic

from tailgate.prefix.fingerprints import Fingerprinter, Fingerprints
from tailgate.wire.call import Call
from tailgate.wire.large_prompt import large_prompt_parts
from tailgate.wire.large_request import read_large_body
from tailgate.wire.outline import Steps
from tailgate.wire.prompt import Part

LARGE_BODY_BYTES = 128 * 1024
_TURN_S = 0.001

Fingerprinted = tuple[list[Part], Fingerprints]


class LargeBodies:
    def __init__(self, fingerprint_key: bytes) -> None:
        self._fingerprinter = Fingerprinter(fingerprint_key)
        # One at a time bounds a turn's work and the copies. Each waits only for its like in size.
        self._by_size: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def read(self, call: Call, body: bytes) -> Fingerprinted | None:
        """Does what `call.read_body` would. None if the call has no prompt."""
        async with self._by_size[len(body).bit_length() // 3]:
            steps = self._steps(call, body)
            try:
                while True:
                    await asyncio.sleep(0)
                    until = monotonic() + _TURN_S
                    next(steps)
                    while monotonic() < until:
                        next(steps)
            except StopIteration as done:
                found: Fingerprinted | None = done.value
            await asyncio.sleep(0)  # routing and sending come next
            return found

    def _steps(self, call: Call, body: bytes) -> Steps[Fingerprinted | None]:
        yield from read_large_body(call, body)
        if call.dialect is None or call.fields is None:
            return None
        parts = yield from large_prompt_parts(call.dialect.name, call.fields)
        prints = yield from self._fingerprinter.read_in_steps(call.asked.model or "", parts)
        return parts, prints
