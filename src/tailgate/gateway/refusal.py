from tailgate.gateway.transport.base import Headers
from tailgate.reason import Reason
from tailgate.wire.values import Json


class Refusal(Exception):
    """tailgate turns the request down."""

    def __init__(
        self,
        reason: Reason,
        message: str,
        headers: Headers | None = None,
        details: Json | None = None,
    ) -> None:
        assert reason.status is not None
        self.reason = reason
        self.status = reason.status
        self.message = message
        self.headers = headers or []
        self.details = details
