"""Gives numba code raw addresses, by which pages locate their strips: loads, stores, prefetches and vector adds."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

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


load_uint8, load_uint16, load_uint32 = _loader(8), _loader(16), _loader(32)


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
