"""Turns the `.cu` files beside this module into callable kernels."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

SOURCE_FOLDER = Path(__file__).parent

# A fused multiply-add rounds once where the CPU twins round twice.
COMPILER_OPTIONS = ("-std=c++17", "--fmad=false")

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def read_source(file_name: str) -> str:
    """Returns a file's text with its headers inlined, so that CuPy's disk cache notices a changed header."""
    text = (SOURCE_FOLDER / file_name).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda include: read_source(include[1]), text)


@functools.cache
def _load_module(file_name: str, defines: tuple[str, ...]) -> Any:
    import cupy

    options = COMPILER_OPTIONS + tuple(f"-D{define}" for define in defines)
    return cupy.RawModule(code=read_source(file_name), options=options)


def compile_together(files: dict[str, tuple[str, ...]]) -> None:
    """Compiles `files` for the current GPU side by side, each with its macros. A failure shows on first use."""
    import cupy

    gpu_id, (first, *others) = cupy.cuda.runtime.getDevice(), [_load_module(*file) for file in files.items()]

    def compile_one(module: Any) -> None:
        cupy.cuda.runtime.setDevice(gpu_id)
        module.compile()

    first.compile()  # This loads the compiler, before the threads could race to do so.
    with ThreadPoolExecutor(thread_name_prefix="oocgbm-compile") as pool:
        for module in others:
            pool.submit(compile_one, module)


def load_kernel(file_name: str, name: str, defines: tuple[str, ...] = ()) -> Any:
    """Compiles and returns the `extern "C"` kernel `name` for the current GPU. `defines` are `NAME=value` macros."""
    return _load_module(file_name, defines).get_function(name)
