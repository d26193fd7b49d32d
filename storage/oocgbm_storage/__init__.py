"""Writes, reads and verifies stores: binned tables on a disk or at a URL. docs/formats.md describes the format.

Start with `store` (reading) and `writer` (writing). `manifest` lists a store's files, `transaction` replaces them
atomically, and `folders/` hides whether they are local or remote. This package knows nothing of trees.

`dense_layout` and `sparse_layout` say where bins lie. To read them, `store_bins` finds a block's arrays, `block_reader`
finds features among their chunks, and `block_chunks` reads those through each array's `bin_reader`.
"""

from oocgbm_storage.appending import Appender
from oocgbm_storage.chunks import ChunkPlaces, Entries
from oocgbm_storage.errors import StoreError
from oocgbm_storage.features import MISSING_NAN, MISSING_NONE, MISSING_ZERO, FeatureTable
from oocgbm_storage.manifest import FORMAT_VERSION
from oocgbm_storage.names import Names
from oocgbm_storage.store import Store, is_store
from oocgbm_storage.transaction import check_destination
from oocgbm_storage.writer import StoreWriter

__all__ = [
    "FORMAT_VERSION",
    "MISSING_NAN",
    "MISSING_NONE",
    "MISSING_ZERO",
    "Appender",
    "ChunkPlaces",
    "Entries",
    "FeatureTable",
    "Names",
    "Store",
    "StoreError",
    "StoreWriter",
    "check_destination",
    "is_store",
]
