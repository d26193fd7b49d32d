"""From files, arrays and batches to bin edges and a store, or to batches for prediction."""

from oocgbm.ingest.build import bin_source, build_store

__all__ = ["bin_source", "build_store"]
