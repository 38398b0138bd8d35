"""Reads public traffic traces. docs/traces.md describes the formats."""

from tailgate.load.traces.file import read_trace
from tailgate.load.traces.request import BLOCK_TOKENS, TraceError, TraceRequest

__all__ = ["BLOCK_TOKENS", "TraceError", "TraceRequest", "read_trace"]
