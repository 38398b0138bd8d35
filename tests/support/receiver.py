"""A transport's receiver that notes what it hears."""

import asyncio
import re

_LEGAL_ORDER = re.compile(r"(sending (head (body )*)?)?error |sending head (body )*end ")


class Heard:
    def __init__(self):
        self.status = self.headers = self.reused = None
        self.body = b""
        self.ending = asyncio.get_running_loop().create_future()  # "end", or the error's reason
        self._calls = ""

    @property
    def in_legal_order(self):
        """With exactly one ending, and nothing after it."""
        return _LEGAL_ORDER.fullmatch(self._calls) is not None

    def on_sending(self, reused):
        self._calls += "sending "
        self.reused = reused

    def on_head(self, status, headers):
        self._calls += "head "
        self.status, self.headers = status, list(headers)

    def on_body(self, data, last=False):
        self._calls += "body "
        self.body += data

    def on_end(self):
        self._calls += "end "
        self.ending.set_result("end")

    def on_error(self, reason):
        self._calls += "error "
        self.ending.set_result(reason)
