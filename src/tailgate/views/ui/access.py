"""Who may see the pages."""

import hmac
import re
import time
from dataclasses import dataclass

from fastapi import Request

from tailgate.host_header import names_loopback

COOKIE = "tailgate_session"
SESSION_S = 12 * 3600


@dataclass(frozen=True, repr=False)
class Access:
    token: bytes | None
    on_loopback: bool

    def allows_host(self, request: Request) -> bool:
        return not self.on_loopback or names_loopback(request.headers.get("host", ""))

    def allows(self, request: Request) -> bool:
        if self.token is None:
            return True
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self.is_token(given):
            return True
        cookie = request.cookies.get(COOKIE, "")
        ends = re.match(r"\d{1,12}", cookie)
        return bool(
            ends
            and int(ends[0]) > time.time()
            and hmac.compare_digest(cookie.encode(), self._session(int(ends[0])).encode())
        )

    def is_token(self, given: str) -> bool:
        return bool(self.token) and hmac.compare_digest(given.strip().encode(), self.token or b"")

    def new_session(self) -> str:
        return self._session(int(time.time()) + SESSION_S)

    def _session(self, ends: int) -> str:
        """Signed, so that the cookie doesn't hold the token and any replica of the UI takes it."""
        return f"{ends}.{hmac.new(self.token or b'', b'session %d' % ends, 'sha256').hexdigest()}"
