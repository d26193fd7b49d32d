"""Files on object stores and other fsspec file systems. docs/object-storage.md describes the behaviour."""
