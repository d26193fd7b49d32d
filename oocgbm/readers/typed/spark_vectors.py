"""Spark ML's vectors: a struct that holds, row by row, either all values or the indices and values of some."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError

# The type to which Python's dicts are converted. It has floats, as pandas makes floats of integers with gaps.
VECTOR_TYPE = pa.struct(
    {
        "type": pa.float64(),
        "size": pa.float64(),
        "indices": pa.large_list(pa.int64()),
        "values": pa.large_list(pa.float64()),
    }
)
VECTOR_FIELDS = frozenset(field.name for field in VECTOR_TYPE)
_SPARSE, _DENSE = 0, 1


def is_vector(arrow_type: pa.DataType) -> bool:
    return pa.types.is_struct(arrow_type) and {field.name for field in arrow_type} == VECTOR_FIELDS


def vector_lengths(vectors: pa.Array) -> np.ndarray:
    """Return the length of each row's vector, or -1 where the row has none."""
    fields = _fields_of(vectors)
    lengths = np.where(_integers(fields["type"]) == _SPARSE, _integers(fields["size"]), list_lengths(fields["values"]))
    return np.where(np.asarray(vectors.is_valid()), np.maximum(lengths, 0), -1)


def list_lengths(lists: pa.Array) -> np.ndarray:
    """Return the length of each row's list, or -1 where the row has none."""
    import pyarrow.compute as pc

    if lists.null_count == len(lists):
        return np.full(len(lists), -1)
    return np.asarray(pc.list_value_length(lists).fill_null(-1))


def dense_elements(vectors: pa.Array, length: int, place: Callable[[int], str]) -> pa.Array:
    """Return all elements of the vectors that are not null, row by row. Each vector must have this `length`."""
    rows = np.flatnonzero(np.asarray(vectors.is_valid()))
    fields = _fields_of(vectors.drop_null())
    kinds = _integers(fields["type"])
    counts, index_counts = (np.maximum(list_lengths(fields[name]), 0) for name in ("values", "indices"))
    is_sparse = kinds == _SPARSE

    def refuse(numbers: np.ndarray, problem: str) -> None:
        if len(numbers):
            raise InputError(f"{place(int(rows[numbers[0]]))}: the Spark vector {problem}")

    refuse(np.flatnonzero(~is_sparse & (kinds != _DENSE)), "is neither sparse nor dense")
    refuse(np.flatnonzero(is_sparse & (counts != index_counts)), "does not have one index for each value")
    values = _elements_of(fields["values"]).cast(pa.float64())
    if not is_sparse.any():
        return values
    indices = _integers(_elements_of(fields["indices"].filter(is_sparse)))
    owners = np.repeat(np.flatnonzero(is_sparse), counts[is_sparse])
    refuse(owners[(indices < 0) | (indices >= length)], f"has an index outside 0 to {length - 1}")
    numbers, is_listed = np.asarray(values), np.repeat(is_sparse, counts)
    matrix = np.zeros((len(rows), length))
    matrix[owners, indices] = numbers[is_listed]
    matrix[~is_sparse] = numbers[~is_listed].reshape(-1, length)
    return pa.array(matrix.reshape(-1))


def _fields_of(vectors: pa.Array) -> dict[str, pa.Array]:
    return dict(zip((field.name for field in vectors.type), vectors.flatten(), strict=True))


def _integers(column: pa.Array) -> np.ndarray:
    return np.asarray(column.cast(pa.int64(), safe=False).fill_null(-1))


def _elements_of(lists: pa.Array) -> pa.Array:
    return pa.nulls(0) if pa.types.is_null(lists.type) else lists.flatten()
