from typing import Any

from tailgate.gateway.transport.base import Headers
from tailgate.reason import REASONS, Reason
from tailgate.wire.values import Json


class Refusal(Exception):
    """tailgate turns the request down."""

    def __init__(self, *given: Any) -> None:
        self._set(*(given[1:] if isinstance(given[0], int) else given))

    def _set(
        self,
        reason: Reason,
        message: str,
        headers: Headers | None = None,
        details: Json | None = None,
    ) -> None:
        self.reason = reason = REASONS[reason]
        assert reason.status is not None
        self.status = reason.status
        self.code = reason.value
        self.message = message
        self.headers = headers or []
        self.details = details
