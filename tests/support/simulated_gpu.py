"""The CPU's kernels behind a GPU's rules: its own memory, full of rubbish, and copies that land when awaited."""

import weakref

import numpy as np

from oocgbm_kernels import DeviceMemoryError
from oocgbm_kernels.cpu.device import CpuDevice


class LateCopies:
    def __init__(self, device):
        self._device, self._pending, self.landed = device, [], 0

    def copy(self, target, offset, source):
        self._pending.append((target, offset, source))

    def mark(self):
        return Landing(self, self.landed + len(self._pending))

    def land(self, count):
        while self.landed < count:
            self._device.copy(*self._pending.pop(0))
            self.landed += 1


class Landing:
    def __init__(self, copies, count):
        self._copies, self._count = copies, count

    @property
    def done(self):
        return self._copies.landed >= self._count

    def synchronize(self):
        self._copies.land(self._count)


class SimulatedGpu(CpuDevice):
    kind = "cuda"
    is_host = False

    def __init__(self):
        super().__init__(2)
        self.name, self._held = "a simulated GPU", 0
        self.capacity = 4 * 10**9
        """What other programs leave of its memory."""

    def free_bytes(self):
        return max(self.capacity - self._held, 0)

    def reset_peak(self):
        self.peak_bytes = 0

    def empty(self, shape, dtype):
        buffer = super().empty(shape, dtype)
        if buffer.nbytes > self.free_bytes():
            raise DeviceMemoryError(f"{self.name} has run out of memory")
        buffer.reshape(-1).view(np.uint8).fill(0xA5)
        self._held += buffer.nbytes
        self.peak_bytes = max(self.peak_bytes, self._held)
        weakref.finalize(buffer.base, self._release, buffer.nbytes)
        return buffer

    def put(self, array):
        buffer = self.empty(array.shape, array.dtype)
        buffer[...] = array
        return buffer

    def zeros(self, shape, dtype):
        return self.put(np.zeros(shape, dtype))

    def _release(self, size):
        self._held -= size

    def new_copy_queue(self):
        return LateCopies(self)
