"""The on-disk format of binned tables, which docs/formats.md describes."""

from oocgbm_storage.appending import Appender
from oocgbm_storage.errors import StoreError
from oocgbm_storage.features import GROUP_BYTES, MISSING_NAN, MISSING_NONE, MISSING_ZERO, FeatureTable
from oocgbm_storage.manifest import FORMAT_VERSION
from oocgbm_storage.store import Store, is_store
from oocgbm_storage.transaction import check_destination
from oocgbm_storage.writer import StoreWriter

__all__ = [
    "FORMAT_VERSION",
    "GROUP_BYTES",
    "MISSING_NAN",
    "MISSING_NONE",
    "MISSING_ZERO",
    "Appender",
    "FeatureTable",
    "Store",
    "StoreError",
    "StoreWriter",
    "check_destination",
    "is_store",
]
