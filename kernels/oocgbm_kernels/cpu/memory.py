"""Gives numba code raw addresses, by which pages locate their strips: loads, stores, prefetches and vector steps."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from oocgbm_kernels.cpu.threads import inlined

FLAGS = 64
"""Loops flag this many items at a time in an int64, where the processor could not predict a branch for each."""

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_CELL = ir.VectorType(_INT64, 2)


def _pointer(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


def _loader(bits: int) -> Any:
    def load(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.zext(builder.load(_pointer(builder, arguments[0], ir.IntType(bits)), align=1), _INT64)

        return types.int64(types.int64), generate

    load.__name__ = f"load_uint{bits}"
    return intrinsic(load)


load_uint8, load_uint16, load_uint32, load_uint64 = map(_loader, (8, 16, 32, 64))


@intrinsic
def _as_pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _pointer(builder, arguments[0], ir.IntType(8))

    return types.voidptr(types.int64), generate


@inlined
def address_of(array: Any) -> int:
    """Returns where `array` starts. numba frees an array after its last use by name, so it should be an argument."""
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@inlined
def array_at(address: int, length: int, dtype: type) -> Any:
    """Returns the memory at `address` as an array. Only loops over arrays are vectorised."""
    return numba.carray(_as_pointer(address), length, dtype)


@intrinsic
def transpose_bytes(context: Any, lines: Any, first: Any, target: Any, step: Any) -> Any:
    """Transposes 16 x 16 bytes. Byte `first + j` of line i becomes byte i at `target + j * step`.

    `lines` is the address of the 16 lines' int64 addresses.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lines, first, target, step = arguments
        side, half = 16, 8
        vector, order = ir.VectorType(ir.IntType(8), side), ir.VectorType(_INT32, side)
        starts = (builder.load(_pointer(builder, builder.add(lines, _INT64(8 * i)), _INT64)) for i in range(side))
        vectors = [builder.load(_pointer(builder, builder.add(start, first), vector), align=1) for start in starts]
        # Interleaving each vector with the one 8 later moves a bit from the line's number to the byte's.
        zips = [order([low + i // 2 + i % 2 * side for i in range(side)]) for low in (0, half)]
        for _ in range(4):
            vectors = [builder.shuffle_vector(vectors[i], vectors[i + half], one) for i in range(half) for one in zips]
        for row, values in enumerate(vectors):
            place = builder.add(target, builder.mul(step, _INT64(row)))
            builder.store(values, _pointer(builder, place, vector), align=1)
        return context.get_dummy_value()

    return types.none(*[types.int64] * 4), generate


@intrinsic
def store_uint32(context: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(builder.trunc(arguments[1], _INT32), _pointer(builder, arguments[0], _INT32))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), generate


@intrinsic
def add_to_cell(context: Any, address: Any, gradient: Any, hessian: Any) -> Any:
    """Adds `gradient` and `hessian` to the two int64 at `address`, with one vector instruction."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cell = _pointer(builder, arguments[0], _CELL)
        addend = ir.Constant(_CELL, None)
        for part in (0, 1):
            addend = builder.insert_element(addend, arguments[1 + part], _INT32(part))
        builder.store(builder.add(builder.load(cell, align=8), addend), cell, align=8)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte_pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], kind)
        for_reading, keep_close, as_data = _INT32(0), _INT32(3), _INT32(1)
        builder.call(function, [builder.inttoptr(arguments[0], byte_pointer), for_reading, keep_close, as_data])
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic
def float_from_bits(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.DoubleType())

    return types.float64(types.int64), generate


@intrinsic
def lowest_bit(context: Any, word: Any) -> Any:
    """Returns the number of the lowest bit that is set in `word`, which must not be 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate


@inlined
def first_flags(count: int) -> int:
    """Returns the int64 whose lowest `count` bits are set, for a `count` from 1 to 64."""
    return ~(-2 << count - 1)
