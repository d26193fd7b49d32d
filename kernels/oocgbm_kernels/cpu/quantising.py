"""Turns gradients and hessians into small whole numbers. Every step repeats `quantising.cu`."""

import numpy as np

from oocgbm_kernels.cpu.partition import hash_row
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.records import DROPPED_HESSIAN

f32 = np.float32
u64 = np.uint64


@inlined
def _quantised(value: f32, largest: f32, steps: f32, draw: int) -> f32:
    """Scales the size of `value` so that `largest` becomes `steps`, adds `draw` / 65536, and rounds down."""
    whole = np.int32(min(abs(value) / largest * steps + f32(draw) / f32(65536), steps))
    return f32(-whole if value < 0 else whole)


@compiled
def quantise(
    gradients: np.ndarray,
    first_row: int,
    row_numbers: np.ndarray,
    largest: np.ndarray,
    steps: np.ndarray,
    key: u64,
    target: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for row in range(u64(start), u64(stop)):
        number, hessian = row_numbers[row] if len(row_numbers) else first_row + np.int64(row), gradients[row, 1]
        draws = np.int64(hash_row(key, number) >> u64(32)) if key else 0x80008000
        is_dropped = f32(hessian).view(np.uint32) == DROPPED_HESSIAN
        target[row, 0] = _quantised(gradients[row, 0], largest[0], steps[0], draws >> 16)
        target[row, 1] = hessian if is_dropped else _quantised(hessian, largest[1], steps[1], draws & 65535)
