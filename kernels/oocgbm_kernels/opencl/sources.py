"""Joins the `.cl` files into one program, with the definitions that they share with CUDA.

A line `#take FILE: NAME ...` stands for those top-level definitions of a file in `cuda/`, so that the records and the
arithmetic are written once. They must keep to the part of C++ that `_IN_OPENCL_C` can turn into OpenCL C 1.2.

A kernel is written with plain pointers. But a buffer may start anywhere in its arena, so each `global` parameter
becomes two, an arena and an offset. A parameter `Arenas arenas` becomes all the arenas.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oocgbm_kernels.cuda.compiler import SOURCE_FOLDER as CUDA_FOLDER
from oocgbm_kernels.opencl.arenas import MOST_ARENAS, OFFSET_BITS

_INTEGER_FILES = ("common", "partition", "histogram", "packing", "entries", "row_sums", "checksum")
_FLOAT64_FILES = ("scores", "split_search")

_TAKE = re.compile(r"^#take (\S+): (.+)$", re.MULTILINE)
_KERNEL = re.compile(r"^kernel void (\w+)\(([^)]*)\) \{", re.MULTILINE)
# A definition is a line that starts in the first column, and the indented lines and closing brace that follow it.
_DEFINITION = re.compile(r"^[^\s/}].*(?:\n(?:\n?[ }].*))*", re.MULTILINE)

_IN_OPENCL_C = (
    (r"^struct __align__\((\d+)\) (\w+) (\{.*\});", r"typedef struct __attribute__((aligned(\1))) \3 \2;"),
    (r"^struct (\w+) (\{.*\});", r"typedef struct \2 \1;"),
    (r"^__device__ const ", "constant "),
    (r"^__device__ (__forceinline__ )?", "static inline "),
    (r"(const \w+)& ", r"\1 "),
    (r"(const \w+\*)( __restrict__)?", r"global \1"),
    (r"\b(0x[0-9a-f]+|\d+)(u?)ll\b", r"\1\2l"),
    (r"long long", "long"),
    (r"__longlong_as_double", "as_double"),
    (r"fminf|fabsf", lambda name: name[0][:-1]),
    (r"\((\w+) << (\d+) \| \1 >> \d+\)", r"rotate(\1, \2ul)"),
    # OpenCL C has no default arguments.
    (r"int word = 0\)", "int word)"),
    (r"word_of\(([^,()]+)\)", r"word_of(\1, 0)"),
)

SCALAR_TYPES = {"int": np.int32, "i64": np.int64, "u64": np.uint64, "float": np.float32, "double": np.float64}


class Source(NamedTuple):
    text: str
    parameters: dict[str, list[str]]
    """The kind of each kernel's parameters as written: `global`, `local`, or else the name of the type."""


def read_program(has_float64: bool) -> Source:
    """Returns all the kernels that a device can run. The compiler must be given `ITEMS` and `HAS_INT64_ATOMICS`."""
    names = _INTEGER_FILES + _FLOAT64_FILES * has_float64
    text = "\n".join(Path(__file__).with_name(f"{name}.cl").read_text(encoding="utf-8") for name in names)
    text = _TAKE.sub(lambda line: "\n".join(take(line[1], name) for name in line[2].split()), text)
    kinds = {name: [one.split()[0] for one in listed.split(",")] for name, listed in _KERNEL.findall(text)}
    head = f"#define MOST_ARENAS {MOST_ARENAS}\n#define OFFSET_BITS {OFFSET_BITS}\n"
    return Source(head + _KERNEL.sub(_with_arenas, text), kinds)


def take(file_name: str, name: str) -> str:
    """Returns in OpenCL C the definition of `name` in a CUDA file. A constant brings the others of its line along."""
    defines = re.compile(rf"#define {name} |(struct|enum) .*\b{name} \{{|[^(=]*\b{name}[(\[]|const .*\b{name} = ")
    for definition in _DEFINITION.findall((CUDA_FOLDER / file_name).read_text(encoding="utf-8")):
        if defines.match(definition):
            return _translate(definition)
    raise LookupError(f"an OpenCL kernel takes {name} from cuda/{file_name}, which does not define it")


def _translate(definition: str) -> str:
    for pattern, replacement in _IN_OPENCL_C:
        definition = re.sub(pattern, replacement, definition, flags=re.DOTALL)
    if constants := re.match(r"const (\w+) (.*);", definition):
        pairs = (constant.split(" = ") for constant in constants[2].split(", "))
        return "\n".join(f"#define {name} (({constants[1]})({value}))" for name, value in pairs)
    if result := re.match(r"static inline (\w+) ", definition):
        literal = r"(double2)(\1)" if result[1] == "double2" else rf"({result[1]}){{\1}}"
        return re.sub(r"(?<=return )\{([^}]*)\}", literal, definition)
    return definition


def _with_arenas(kernel: re.Match[str]) -> str:
    parameters, opening = [], []
    for parameter in map(str.strip, kernel[2].split(",")):
        kind, name = parameter.rsplit(maxsplit=1)
        if kind == "Arenas":
            arenas = [f"arena_{number}" for number in range(MOST_ARENAS)]
            parameters += [f"global u8* {arena}" for arena in arenas]
            opening.append(f"{parameter} = {{{{{', '.join(arenas)}}}}};")
        elif kind.startswith("global"):
            parameters += [f"global u8* {name}_arena", f"i64 {name}_offset"]
            opening.append(f"{parameter} = ({kind})({name}_arena + {name}_offset);")
        else:
            parameters.append(parameter)
    size = "__attribute__((reqd_work_group_size(ITEMS, 1, 1)))"
    return f"kernel {size} void {kernel[1]}({', '.join(parameters)}) {{ {' '.join(opening)}"
