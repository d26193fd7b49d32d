class StoreError(Exception):
    """A store cannot be read or written. The message names the file."""
