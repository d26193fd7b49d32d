"""Reads or hashes many chunks in one compiled call, which never takes the GIL.

With a Python call for each chunk, threads spend most of their time passing the GIL around. A read only says whether it
succeeded. If it did not, the Python code reads again, and finds and reports the cause.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xxhash

# Other results are the number of a chunk whose checksum did not match.
DONE, NOT_DONE = -1, -2

_DIRECT_ALIGNMENT = 4096
# Chunks are checked in batches of a size that is still in the processor's cache.
_BATCH_BYTES = 1 << 19
_SEEK_END = os.SEEK_END
_compiling = threading.Lock()
# These become the system's and xxhash's C functions, which only compiled code can call.
_open: Any = None
_lseek: Any = None
_pread: Any = None
_close: Any = None
_xxh3: Any = None


class Tiles(NamedTuple):
    """The files of one block, in the order of their chunks."""

    first_chunks: np.ndarray  # int64 [tiles + 1]
    paths: np.ndarray  # uint8 [tiles, bytes]; each ends with a zero
    file_sizes: np.ndarray  # int64
    is_sparse: np.ndarray  # bool: whether its chunks are checked in any case


def compiled_reader() -> Callable[..., int] | None:
    """Return `_read_chunks`, compiled, or None on a system that lacks the C functions that it calls."""
    with _compiling:
        return _compile(_read_chunks)


def compiled_hasher() -> Callable[..., int] | None:
    """Return `_hash_chunks`, compiled, or None where `compiled_reader` does."""
    with _compiling:
        return _compile(_hash_chunks)


def open_flags(direct: bool) -> int:
    return os.O_RDONLY | getattr(os, "O_CLOEXEC", 0) | (getattr(os, "O_DIRECT", 0) if direct else 0)


@functools.cache
def _compile(routine: Callable[..., int]) -> Callable[..., int] | None:
    if os.name != "posix" or sys.maxsize < 1 << 32 or (xxh3 := _find_xxh3()) is None:
        return None
    import llvmlite.binding
    import numba
    from numba.types import ExternalFunction, int32, int64, uint64

    if numba.config.DISABLE_JIT:
        return None
    system = ctypes.CDLL(None)
    for name, function, signature in [
        ("_open", system.open, int32(uint64, int32)),
        ("_lseek", system.lseek, int64(int32, int64, int32)),
        ("_pread", system.pread, int64(int32, uint64, int64, int64)),
        ("_close", system.close, int32(int32)),
        ("_xxh3", xxh3, uint64(uint64, int64)),
    ]:
        llvmlite.binding.add_symbol(f"oocgbm{name}", ctypes.cast(function, ctypes.c_void_p).value)
        globals()[name] = ExternalFunction(f"oocgbm{name}", signature)
    try:
        return numba.njit(nogil=True, cache=True)(routine)
    except RuntimeError:  # No folder for the compiled code is writable.
        return numba.njit(nogil=True)(routine)


def _find_xxh3() -> Any:
    """Return the C function behind xxhash's XXH3, if its library exports one that gives the same checksums."""
    try:
        library = ctypes.CDLL(sys.modules["xxhash._xxhash"].__file__)
    except (KeyError, OSError):
        return None
    trial = bytes(range(256)) * 9
    for name in ("XXH3_64bits_dispatch", "XXH3_64bits"):
        if function := getattr(library, name, None):
            function.restype, function.argtypes = ctypes.c_uint64, (ctypes.c_char_p, ctypes.c_size_t)
            if function(trial, len(trial)) == xxhash.xxh3_64_intdigest(trial):
                return function
    return None


def _hash_chunks(address: int, stride: int, size: int, checksums: np.ndarray) -> int:
    """Fill `checksums` with those of chunks of `size` bytes, which start `stride` bytes apart from `address` on."""
    for chunk in range(len(checksums)):
        checksums[chunk] = _xxh3(address + chunk * stride, size)
    return DONE


def _read_chunks(
    chunks: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    checksums: np.ndarray,
    first_chunks: np.ndarray,
    paths: np.ndarray,
    file_sizes: np.ndarray,
    is_sparse: np.ndarray,
    out: np.ndarray,
    flags: int,
    direct: bool,
    check: bool,
) -> int:
    """Read `chunks` back to back into `out`. `offsets` (in their tiles), `sizes` and `checksums` have an item for every
    chunk of the block, and the next four arguments are its `Tiles`."""
    address, total, previous = np.int64(out.ctypes.data), 0, -1
    for chunk in chunks:
        if not previous < chunk < len(sizes) or (
            direct and (address | offsets[chunk] | sizes[chunk]) % _DIRECT_ALIGNMENT
        ):
            return NOT_DONE
        total, previous = total + sizes[chunk], chunk
    if total != len(out):
        return NOT_DONE
    start, tile, open_tile, file, result = 0, 0, -1, -1, DONE
    while start < len(chunks) and result == DONE:
        while chunks[start] >= first_chunks[tile + 1]:
            tile += 1
        is_checked, offset, size, stop = check or is_sparse[tile], offsets[chunks[start]], 0, start
        while stop < len(chunks) and chunks[stop] < first_chunks[tile + 1] and offsets[chunks[stop]] == offset + size:
            size, stop = size + sizes[chunks[stop]], stop + 1
            if is_checked and not direct and size >= _BATCH_BYTES:
                break
        if size and tile != open_tile:
            if file >= 0:
                _close(file)
            file, open_tile = _open(paths[tile].ctypes.data, flags), tile
            if file < 0 or _lseek(file, 0, _SEEK_END) != file_sizes[tile]:
                result = NOT_DONE
        filled = 0
        while filled < size and result == DONE:
            count = _pread(file, address + filled, size - filled, offset + filled)
            filled, result = filled + count, DONE if count > 0 else NOT_DONE
        for chunk in chunks[start:stop]:
            if is_checked and result == DONE and _xxh3(address, sizes[chunk]) != checksums[chunk]:
                result = chunk
            address += sizes[chunk]
        start = stop
    if file >= 0:
        _close(file)
    return result
