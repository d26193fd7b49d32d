"""What a store's features take of `host_memory` in training and prediction, apart from their bins."""

from collections.abc import Sequence

from oocgbm_storage import FeatureTable

# In a store's feature table; in a run's layouts and look-up tables; and in a model.
_BYTES_PER_STORED_FEATURE, _BYTES_PER_USED_FEATURE, _BYTES_PER_MODEL_FEATURE = 220, 200, 100
# Up to this much, those and the edges count as part of the interpreter's own memory.
_UNCOUNTED_BYTES = 64 << 20


def memory_of_features(tables: Sequence[FeatureTable], models: int) -> int:
    """The bytes for the names, statistics and edges of a run's stores, beyond the interpreter's share."""
    held = sum(len(table) * _BYTES_PER_STORED_FEATURE + table.edges.nbytes for table in tables)
    used = len(tables[0]) * (_BYTES_PER_USED_FEATURE + models * _BYTES_PER_MODEL_FEATURE)
    return max(held + used - _UNCOUNTED_BYTES, 0)
