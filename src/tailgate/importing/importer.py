"""Reads a file of requests."""

from tailgate.importing.log import Log, read_log
from tailgate.importing.readers import Hints

__all__ = ["Hints", "Log", "read_log"]
