class StoreError(OSError):
    """The store cannot be used. The message names the file and the cause."""
