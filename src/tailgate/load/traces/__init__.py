"""Reads public traffic traces. docs/traces.md describes the formats."""

from tailgate.load.traces.file import from_zero, read_trace, requests_in
from tailgate.load.traces.request import BLOCK_TOKENS, TraceError, TraceRequest

__all__ = ["BLOCK_TOKENS", "TraceError", "TraceRequest", "from_zero", "read_trace", "requests_in"]
