"""The errors that a command shows as one line, without a traceback."""


class ConfigError(Exception):
    """Bad settings. The message names the source, the key and the fix, and quotes no secret."""


class StoreError(OSError):
    """The store cannot be used. The message names it and the cause."""
