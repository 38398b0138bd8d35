class ConfigError(Exception):
    """Bad settings. The message names the source, the key and the fix, and quotes no secret."""
