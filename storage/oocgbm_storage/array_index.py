"""Completes an array of bins whose tiles are written: adds its zarr metadata and its index, and returns its entry."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oocgbm_storage.checksums import checksum, text_checksum
from oocgbm_storage.dense_layout import DensePlan
from oocgbm_storage.layout import CHECKSUMS_NAME, METADATA_NAME
from oocgbm_storage.parts import DenseEntry, SparseEntry
from oocgbm_storage.sparse_layout import COUNTS_KEY, SparsePlan
from oocgbm_storage.transaction import Transaction


def finish_dense(transaction: Transaction, path: str, plan: DensePlan, checksums: np.ndarray) -> DenseEntry:
    """Complete the dense array in the folder `path`, given its chunks' `checksums` as uint64 [blocks, chunks]."""
    return DenseEntry(path, plan.layout, *_write_index(transaction, path, plan, _table(checksums, "<u8", plan)))


def finish_sparse(
    transaction: Transaction, path: str, plan: SparsePlan, counts: np.ndarray, checksums: np.ndarray
) -> SparseEntry:
    """Complete the sparse array in the folder `path`, given each bundle's number of entries and its checksum, both as
    [blocks, bundles]. The checksums of empty bundles are ignored."""
    layout, counts = plan.layout, _table(counts, "<u4", plan)
    checksums = _table(np.where(counts, checksums, np.uint64(checksum(b""))), "<u8", plan)
    tile_entries = np.add.reduceat(counts, plan.bundles.slab_starts[:-1], axis=1, dtype=np.int64)
    summary = _write_index(transaction, path, plan, checksums, counts)
    entry = SparseEntry(path, layout, *summary, tile_entries.tolist())
    _write(transaction, f"{path}/{COUNTS_KEY}", [counts.reshape(-1).view(np.uint8)])
    for name, content in entry.derived_files():
        _write(transaction, name, [content])
    return entry


def _table(values: np.ndarray, dtype: str, plan: DensePlan | SparsePlan) -> np.ndarray:
    if values.shape != (shape := (plan.layout.blocks, plan.layout.chunks)):
        raise ValueError(f"the index of this array must have the shape {shape}, not {values.shape}")
    return np.ascontiguousarray(values, dtype)


def _write_index(
    transaction: Transaction, path: str, plan: DensePlan | SparsePlan, *tables: np.ndarray
) -> tuple[int, str, str]:
    """Write an array's zarr.json and checksums, which are the first of `tables`. Return the metadata's size and
    checksum, and the index's checksum."""
    metadata = plan.zarr_metadata()
    by_block = np.array([list(map(checksum, table)) for table in tables], "<u8").tobytes()
    _write(transaction, f"{path}/{METADATA_NAME}", [metadata])
    _write(transaction, f"{path}/{CHECKSUMS_NAME}", [by_block, tables[0].reshape(-1).view(np.uint8)])
    return len(metadata), text_checksum([metadata]), text_checksum([by_block])


def _write(transaction: Transaction, name: str, buffers: Sequence[Any]) -> None:
    if transaction.is_resumed and not transaction.folder.is_remote:  # An upload replaces a file.
        transaction.folder.discard(name)
    transaction.write(name, buffers)
