"""NumPy vectors of any type, Python objects included, as Arrow arrays."""

import datetime
import decimal
import math
import numbers
import sys
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.readers.typed.field_columns import VECTOR_FIELDS, VECTOR_TYPE
from oocgbm.readers.typed.table import row_ranges

_TEXT = pa.large_string()
_UNREADABLE = pa.struct([])
_OBJECTS_AT_A_TIME = 1 << 16
# A column gets the Arrow type of the first of these classes that all its values belong to.
_OBJECT_TYPES: list[tuple[Any, pa.DataType]] = [
    (str, _TEXT),
    (bytes, pa.large_binary()),
    (bool | np.bool_, pa.bool_()),
    (datetime.timedelta | np.timedelta64, pa.duration("us")),
    (numbers.Integral, pa.int64()),
    (numbers.Real | decimal.Decimal | np.bool_, pa.float64()),
    (datetime.date | np.datetime64, pa.timestamp("us")),
    (datetime.time, pa.time64("us")),
    (list | tuple | np.ndarray, pa.large_list(pa.float64())),
]
_CONTAINERS = list | tuple | np.ndarray | dict | set
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def arrow_type(dtype: np.dtype) -> pa.DataType:
    """Return the Arrow type for a NumPy type other than `object`. A sub-array becomes a list."""
    if dtype.subdtype is not None:
        return pa.list_(arrow_type(dtype.base), math.prod(dtype.shape))
    return arrow_vector(np.zeros(0, dtype)).type if dtype.kind in "biufmMSUT" else _UNREADABLE


def arrow_vector(vector: np.ndarray) -> pa.Array:
    """Convert a vector of any type but `object` to Arrow. Further dimensions make each row a list."""
    if vector.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(arrow_vector(vector.reshape(-1)), math.prod(vector.shape[1:]))
    dtype = vector.dtype
    if dtype.kind == "U":
        # NumPy does not check characters, and a file may hold anything.
        native = np.array(vector, dtype.newbyteorder("="))
        codes = native.view(np.uint32)
        codes[(codes > sys.maxunicode) | ((codes >= 0xD800) & (codes <= 0xDFFF))] = ord("\N{REPLACEMENT CHARACTER}")
        return pa.array(native.tolist(), _TEXT)
    if dtype.kind in "ST":
        return pa.array(vector.tolist(), pa.large_binary() if dtype.kind == "S" else _TEXT)
    if dtype.kind not in "biufmM":
        return unreadable_vector(len(vector))
    if dtype.kind in "mM" and (unit := np.datetime_data(dtype))[0] not in ("ms", "us", "ns"):
        dtype = np.dtype(f"{dtype.kind}8[{'ns' if unit[0] in ('ps', 'fs', 'as') else 's'}]")
    elif dtype.kind in "mM":
        dtype = np.dtype(f"{dtype.kind}8[{unit[0]}]")
    elif dtype.type is np.longdouble:  # Arrow lacks it even where it has 8 bytes, as on Windows and Apple's chips.
        dtype = np.dtype(np.float64)
    native = np.ascontiguousarray(vector, dtype.newbyteorder("="))
    return pa.array(native, mask=np.ma.getmaskarray(vector)) if np.ma.is_masked(vector) else pa.array(native)


def object_type(objects: np.ndarray) -> pa.DataType:
    """Return the Arrow type for a vector of Python objects.

    A mix of numbers and text counts as numbers if those are the greater part, so that a stray word is reported.
    """
    classes: set[type] = set()
    for start, stop in row_ranges(0, len(objects), _OBJECTS_AT_A_TIME):
        classes.update(map(type, objects[start:stop][~_is_absent(objects[start:stop])]))
    if not classes:
        return pa.null()
    if classes == {datetime.date}:
        return pa.date32()
    if all(hasattr(each, "toArray") for each in classes):  # pyspark's vectors
        return VECTOR_TYPE
    if classes == {dict} and next(each for each in objects if type(each) is dict).keys() == VECTOR_FIELDS:
        return VECTOR_TYPE
    for parent, found in _OBJECT_TYPES:
        if all(issubclass(each, parent) for each in classes):
            return found if not pa.types.is_large_list(found) or _holds_numbers(objects) else _UNREADABLE
    if any(issubclass(each, _CONTAINERS) for each in classes):
        return _UNREADABLE
    from oocgbm.readers.values.strings import numbers_of

    values, is_word = numbers_of(_spelled(objects[~_is_absent(objects)][:_OBJECTS_AT_A_TIME]))
    return pa.float64() if np.count_nonzero(~np.isnan(values)) > is_word.sum() else _TEXT


def object_vector(objects: np.ndarray, found: pa.DataType) -> pa.Array:
    """Convert `objects` to an Arrow array of the type `found`, from `object_type`, or to text if that fails."""
    is_absent = _is_absent(objects)
    if found == _UNREADABLE:
        return unreadable_vector(len(objects))
    try:
        if pa.types.is_large_list(found):
            lists = [None if gap else np.asarray(row, np.float64) for row, gap in zip(objects, is_absent, strict=True)]
            return pa.array(lists, found)
        if found == VECTOR_TYPE:
            structs = [None if absent else _as_struct(each) for each, absent in zip(objects, is_absent, strict=True)]
            return pa.array(structs, found, from_pandas=True)
        return pa.array(np.where(is_absent, np.array(None), objects), found)
    except _CONVERSION_ERRORS:
        return _spelled(objects)


def unreadable_vector(rows: int) -> pa.Array:
    """Return a placeholder column of the kind UNREADABLE, for values that Arrow cannot hold."""
    return pa.repeat(pa.scalar({}, _UNREADABLE), rows)


def _as_struct(vector: Any) -> dict[str, Any]:
    """Return a pyspark vector as a dict with the fields of `VECTOR_TYPE`. A dict is returned as it is."""
    if isinstance(vector, dict):
        return vector
    if hasattr(vector, "indices"):
        return {"type": 0, "size": vector.size, "indices": vector.indices, "values": vector.values}
    return {"type": 1, "values": vector.toArray()}


def _is_absent(objects: np.ndarray) -> np.ndarray:
    if "pandas" in sys.modules:
        return sys.modules["pandas"].isna(objects)
    return np.array([each is None or (isinstance(each, float) and math.isnan(each)) for each in objects], bool)


def _holds_numbers(lists: np.ndarray) -> bool:
    first = next((each for each in lists if isinstance(each, _CONTAINERS) and len(each)), ())
    return all(each is None or isinstance(each, numbers.Real | np.bool_) for each in first)


def _spelled(objects: np.ndarray) -> pa.Array:
    pairs = zip(objects, _is_absent(objects).tolist(), strict=True)
    return pa.array([None if is_absent else _spell(each) for each, is_absent in pairs], _TEXT)


def _spell(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < 2**63:
        return str(int(value))
    # A lone surrogate has no UTF-8.
    return str(value).encode(errors="replace").decode()
