class StoreError(Exception):
    """The store cannot be used. The message names the file and the cause."""
