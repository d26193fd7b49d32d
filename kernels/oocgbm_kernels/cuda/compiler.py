"""Turns the `.cu` files beside this module into callable kernels."""

import functools
import re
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


def load_kernel(file_name: str, name: str, defines: tuple[str, ...] = ()) -> Any:
    """Compiles and returns the `extern "C"` kernel `name` for the current GPU. `defines` are `NAME=value` macros."""
    return _load_module(file_name, defines).get_function(name)
