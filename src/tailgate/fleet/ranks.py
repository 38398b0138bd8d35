"""Whether a data-parallel vLLM server is one replica, or one for each of its ranks."""

import contextlib
import re
from collections.abc import Iterable
from time import monotonic

from tailgate.fleet.membership import Membership
from tailgate.fleet.probe import Fetch, Unreachable, pinning_works
from tailgate.fleet.server import Server
from tailgate.fleet.tasks import pause

_LOOK_EVERY_S = 1.0
_ANSWER_WITHIN_S = 30.0
_ASK_AGAIN_AFTER_S = 30.0
_PINS_RESPONSES_FROM = (0, 33)
_VERSION = re.compile(r"(\d+)\.(\d+)")
_MANY_RESPONSES = 10  # and a tenth of all answers, so that a stray call changes nothing


class RankWatch:
    def __init__(self, server: Server, members: Membership, fetch: Fetch) -> None:
        self._server = server
        self._members = members
        self._fetch = fetch
        self._seen: tuple[str, ...] = ()
        self._tested: tuple[str, ...] = ()
        self._unpinned_version: str | None = None

    def see(self, ranks: Iterable[str]) -> None:
        """The ranks that a scrape names."""
        version = self._server.version
        if self._serves_unpinned_calls():
            self._unpinned_version = version
        # An observed server keeps choosing its own ranks.
        whole = self._server.pool.observe or (version and version == self._unpinned_version)
        self._seen = () if whole else tuple(sorted(ranks))

    async def run(self) -> None:
        while True:
            await pause(_LOOK_EVERY_S / 4 if self._seen[1:] else _LOOK_EVERY_S)
            if (ranks := self._seen) != self._tested and not self._server.down:
                with contextlib.suppress(Unreachable):
                    await self._test(ranks)

    def _serves_unpinned_calls(self) -> bool:
        """Older vLLM ignores the header on /v1/responses, and records would name the wrong rank."""
        answers = self._server.answers
        if answers["responses"] < max(_MANY_RESPONSES, answers.total() / 10):
            return False
        version = _VERSION.match(self._server.version or "")
        return bool(version and (int(version[1]), int(version[2])) < _PINS_RESPONSES_FROM)

    async def _test(self, ranks: tuple[str, ...]) -> None:
        works: bool | None = False
        if len(ranks) > 1:
            works = await pinning_works(self._server, ranks, self._fetch, _ANSWER_WITHIN_S)
        if works is None:
            await pause(_ASK_AGAIN_AFTER_S)
        elif not self._server.departed:
            self._tested = ranks
            self._members.set_ranks(self._server, ranks if works else (None,), monotonic())
