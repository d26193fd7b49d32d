"""What the machine can do at best, with none of oocgbm's code in the way. Rates are in GB/s."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import GB

_LEAST_CHUNK_BYTES = 1 << 20


def pinned_to_gpu() -> float:
    import cupy
    import cupyx

    source, target = cupyx.zeros_pinned(1 << 29, "u1"), cupy.empty(1 << 29, "u1")
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        target.set(source)
        cupy.cuda.Device().synchronize()
        seconds.append(time.perf_counter() - started)
    del source, target
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    return (1 << 29) / min(seconds) / GB


def files_to_gpu(store: Path, direct: bool, repeats: int) -> float:
    """Each core reads whole chunk files of bins into pinned RAM and copies them to the GPU. The best of `repeats`."""
    import cupy
    import cupyx

    files = [file for file in store.glob("*/c/*/**/*") if file.stat().st_size >= _LEAST_CHUNK_BYTES]
    size, threads = max(file.stat().st_size for file in files), len(os.sched_getaffinity(0))
    lanes = [
        (cupyx.zeros_pinned(size, "u1"), cupy.empty(size, "u1"), cupy.cuda.Stream(non_blocking=True))
        for _ in range(threads)
    ]

    def deliver(lane: int) -> int:
        (source, target, stream), total = lanes[lane], 0
        for file in files[lane::threads]:
            descriptor = os.open(file, os.O_RDONLY | (os.O_DIRECT if direct else 0))
            count = os.preadv(descriptor, [source[: size - size % 4096]], 0)
            os.close(descriptor)
            target[:count].set(source[:count], stream=stream)
            stream.synchronize()
            total += count
        return total

    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(repeats):
            started = time.perf_counter()
            rates.append(sum(pool.map(deliver, range(threads))) / (time.perf_counter() - started) / GB)
    return max(rates)
