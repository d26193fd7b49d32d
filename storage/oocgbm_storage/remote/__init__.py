"""Files on object stores and other fsspec file systems. docs/clusters.md describes the behaviour."""
