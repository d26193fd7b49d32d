"""Text files: CSV, TSV and their relatives, and LibSVM."""

from oocgbm.ingest.text.shards import open_text_shards

__all__ = ["open_text_shards"]
