"""Machine operations that numba lacks, for the compiled parsers.

Some load several bytes at once, so every text must be followed by `PADDING` line feeds. They check their
bounds under NUMBA_BOUNDSCHECK=1, as indexing does.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from oocgbm_kernels.cpu.threads import compiled

Result = TypeVar("Result")

PADDING = 64
SEARCH_BYTES = 32
# Makes an int64. Otherwise numba recompiles a function for each literal, and int64 with uint64 gives a float.
signed: Callable[[Any], Any] = np.int64

_BYTE, _WORD, _WIDE = ir.IntType(8), ir.IntType(64), ir.IntType(128)
_BYTES = ir.VectorType(_BYTE, SEARCH_BYTES)


def text_loop(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile with numba, without reference counts, which would slow calls. The function must allocate no arrays."""
    return compiled(function, _nrt=False)


def text_step(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile a function that is inlined into a `text_loop`, and cannot be called from Python."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", **options)(function)


def _load(context: Any, builder: Any, signature: Any, arguments: Any, loaded_type: Any, size: int) -> Any:
    text, at = context.make_array(signature.args[0])(context, builder, arguments[0]), arguments[1]
    if numba.config.BOUNDSCHECK:
        for index in (at, builder.add(at, _WORD(size - 1))):
            cgutils.do_boundscheck(context, builder, index, text.nitems)
    return builder.load(builder.bitcast(builder.gep(text.data, [at]), loaded_type.as_pointer()), align=1)


@intrinsic
def byte_at(typing_context: Any, text: Any, at: Any) -> Any:
    """Return `text[at]`, without the test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(_load(context, builder, signature, arguments, _BYTE, 1), _WORD)

    return types.int64(text, types.int64), generate


@intrinsic
def word_at(typing_context: Any, text: Any, at: Any) -> Any:
    """Return `text[at : at + 8]` as a little-endian uint64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(context, builder, signature, arguments, _WORD, 8)

    return types.uint64(text, types.int64), generate


@intrinsic
def matches_at(typing_context: Any, text: Any, at: Any, first: Any, second: Any, third: Any) -> Any:
    """Return a mask whose bit i, for i below `SEARCH_BYTES`, says if `text[at + i]` is `first`, `second` or `third`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded = _load(context, builder, signature, arguments, _BYTES, SEARCH_BYTES)
        lanes = ir.VectorType(ir.IntType(32), SEARCH_BYTES)(None)
        found = ir.VectorType(ir.IntType(1), SEARCH_BYTES)(None)
        for byte in arguments[2:]:
            single = builder.insert_element(_BYTES(None), builder.trunc(byte, _BYTE), _WORD(0))
            repeated = builder.shuffle_vector(single, single, lanes)
            found = builder.or_(found, builder.icmp_unsigned("==", loaded, repeated))
        return builder.zext(builder.bitcast(found, ir.IntType(SEARCH_BYTES)), _WORD)

    return types.uint64(text, types.int64, types.int64, types.int64, types.int64), generate


@intrinsic
def trailing_zeros(typing_context: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, words: builder.cttz(words[0], cgutils.false_bit)


@intrinsic
def leading_zeros(typing_context: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, words: builder.ctlz(words[0], cgutils.false_bit)


@intrinsic
def float_of_bits(typing_context: Any, word: Any) -> Any:
    return types.float64(types.uint64), lambda _, builder, __, words: builder.bitcast(words[0], ir.DoubleType())


@intrinsic
def multiply_wide(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the high and the low 64 bits of the unsigned product `left * right`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.mul(*(builder.zext(word, _WIDE) for word in arguments))
        halves = [builder.trunc(half, _WORD) for half in (builder.lshr(product, _WIDE(64)), product)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(types.uint64, 2)(types.uint64, types.uint64), generate
