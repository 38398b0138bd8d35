from tailgate.gateway.transport.base import Headers
from tailgate.wire.values import Json


class Refusal(Exception):
    """tailgate turns the request down. `code` becomes the record's `error_reason`."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        headers: Headers | None = None,
        details: Json | None = None,
    ) -> None:
        self.status = status
        self.code = code
        self.message = message
        self.headers = headers or []
        self.details = details
