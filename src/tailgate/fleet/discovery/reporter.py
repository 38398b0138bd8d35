"""Tells a source's listener about changes only."""

import logging

from tailgate.fleet.discovery.endpoint import Endpoint, Publish, Trouble

log = logging.getLogger(__name__)


class Reporter:
    """A listener that raises is logged, and told again next time, so that discovery goes on."""

    def __init__(self, publish: Publish, trouble: Trouble) -> None:
        self._publish = publish
        self._trouble = trouble
        self._endpoints: list[Endpoint] | None = None
        self._problem: str | None = None

    def endpoints(self, endpoints: list[Endpoint]) -> None:
        if endpoints == self._endpoints:
            return
        try:
            self._publish(list(endpoints))
            self._endpoints = endpoints
        except Exception:
            self._endpoints = None
            log.exception("Applying the discovered replicas failed")

    def problem(self, problem: str | None) -> None:
        if problem == self._problem:
            return
        try:
            self._trouble(problem)
            self._problem = problem
        except Exception:
            log.exception("Reporting the state of discovery failed")
