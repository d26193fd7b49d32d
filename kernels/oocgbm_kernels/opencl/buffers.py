"""An array in an OpenCL device's memory. It can be sliced, reshaped, viewed and copied as in NumPy, but not read."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from oocgbm_kernels.opencl.arenas import OFFSET_BITS, Allocation
from oocgbm_kernels.opencl.discovery import import_pyopencl

Shape = tuple[int, ...]


def _packed_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


class OpenClBuffer:
    """A view of an `allocation`, which it keeps alive. `offset` counts bytes from the start of the arena."""

    __slots__ = ("__weakref__", "allocation", "dtype", "offset", "shape", "strides")

    def __init__(
        self, allocation: Allocation, offset: int, shape: Shape, dtype: np.dtype, strides: Shape | None = None
    ) -> None:
        self.allocation, self.offset, self.shape, self.dtype = allocation, offset, shape, dtype
        self.strides = strides or _packed_strides(shape, dtype.itemsize)

    @property
    def location(self) -> int:
        return self.allocation.arena.number << OFFSET_BITS | self.offset

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def spanned_bytes(self) -> int:
        """The bytes from the start of the first value to the end of the last, with any gaps."""
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return last + self.itemsize if self.size else 0

    @property
    def T(self) -> "OpenClBuffer":
        return OpenClBuffer(self.allocation, self.offset, self.shape[::-1], self.dtype, self.strides[::-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["OpenClBuffer"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> "OpenClBuffer":
        offset, axis, shape, strides = self.offset, 0, [], []
        for part in index if isinstance(index, tuple) else (index,):
            if part is None:
                shape.append(1)
                strides.append(0)
                continue
            chosen, stride = range(self.shape[axis])[part], self.strides[axis]
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
            offset += stride * (chosen.start if isinstance(chosen, range) else chosen)
            axis += 1
        return OpenClBuffer(
            self.allocation, offset, (*shape, *self.shape[axis:]), self.dtype, (*strides, *self.strides[axis:])
        )

    def __setitem__(self, index: Any, source: "OpenClBuffer") -> None:
        """Queues a copy within the device. Both sides must be contiguous, and must not overlap."""
        target, arena = self[index], self.allocation.arena
        if (target.shape, target.dtype) != (source.shape, source.dtype) or not (
            target.is_contiguous() and source.is_contiguous()
        ):
            raise ValueError(f"{source.dtype} {source.shape} cannot be copied whole to {target.dtype} {target.shape}")
        if target.size:
            places = {"src_offset": source.offset, "dst_offset": target.offset, "byte_count": target.nbytes}
            import_pyopencl().enqueue_copy(arena.queue, arena.memory, source.allocation.arena.memory, **places)

    def reshape(self, *lengths: Any) -> "OpenClBuffer":
        given = tuple(map(int, lengths[0] if isinstance(lengths[0], tuple | list) else lengths))
        shape = tuple(self.size // -math.prod(given) if length == -1 else length for length in given)
        if math.prod(shape) != self.size or not self.is_contiguous():
            raise ValueError(f"a buffer of shape {self.shape} and strides {self.strides} cannot become {given}")
        return OpenClBuffer(self.allocation, self.offset, shape, self.dtype)

    def view(self, dtype: DTypeLike) -> "OpenClBuffer":
        dtype = np.dtype(dtype)
        length, excess = divmod(self.shape[-1] * self.itemsize, dtype.itemsize)
        if excess or (self.shape[-1] > 1 and self.strides[-1] != self.itemsize):
            raise ValueError(f"a buffer of {self.dtype} with shape {self.shape} cannot be viewed as {dtype}")
        shape, strides = (*self.shape[:-1], length), (*self.strides[:-1], dtype.itemsize)
        return OpenClBuffer(self.allocation, self.offset, shape, dtype, strides)

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, _packed_strides(self.shape, self.itemsize), strict=True)
        return not self.size or all(length == 1 or stride == packed for length, stride, packed in axes)
