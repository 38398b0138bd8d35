"""What tailgate needs from each API dialect."""

from collections.abc import Callable
from dataclasses import dataclass

from tailgate.wire.reader import Reader
from tailgate.wire.request import Asked, Fields
from tailgate.wire.values import Json


@dataclass(frozen=True, slots=True)
class Problem:
    """An error of tailgate's own."""

    status: int
    code: str
    message: str
    request_id: str
    details: Json | None = None


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    operation: str  # as the GenAI semantic conventions name it
    read_request: Callable[[Fields], Asked]
    reader: Callable[[Asked], Reader]
    error_body: Callable[[Problem], Json]
    error_event_name: str | None = None
    usage_on_request: bool = False  # a stream has usage only with stream_options.include_usage
    reads_unterminated_event: bool = False  # its SDK takes a last event with no blank line
