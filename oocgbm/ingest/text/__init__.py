"""Text files: CSV, TSV and their relatives, and LibSVM."""

from oocgbm.ingest.text.shards import TextShard, open_text_shards

__all__ = ["TextShard", "open_text_shards"]
