"""The on-disk format of binned tables, which docs/store-format.md describes."""

from oocgbm_storage.errors import StoreError
from oocgbm_storage.features import GROUP_BYTES, MISSING_NAN, MISSING_NONE, MISSING_ZERO, FeatureTable

__all__ = ["GROUP_BYTES", "MISSING_NAN", "MISSING_NONE", "MISSING_ZERO", "FeatureTable", "StoreError"]
