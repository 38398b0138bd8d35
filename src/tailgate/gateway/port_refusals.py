"""What a port answers to something that never became a request."""

import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

MAX_HEAD_BYTES = 256 * 1024
MAX_HEADERS = 512
ANSWERS = {
    "bad_request": (400, "the request is not valid HTTP/1.1"),
    "head_timeout": (408, "the request's head did not arrive within timeouts.client"),
    "head_too_large": (
        431,
        f"the request's head has more than {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} headers",
    ),
    "heads_full": (503, "too many large request heads are being held; try again"),
    "too_many_connections": (503, "all connections are in use (limits.connections); try again"),
}


def answer_to(reason: str) -> bytes:
    """No dialect is known yet, so the body has what each SDK looks for."""
    status, why = ANSWERS[reason]
    kind = "server_error" if status == 503 else "invalid_request_error"
    error = {"message": f"tailgate: {why}", "type": kind, "code": reason}
    body = msgspec.json.encode({"type": "error", "error": error})
    head = STATUS_LINE[status] + (b"retry-after: 1\r\n" if status == 503 else b"")
    head += b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
    return head + b"connection: close\r\n\r\n" + body
