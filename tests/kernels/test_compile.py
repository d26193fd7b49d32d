"""Every `.cu` file compiles, with no GPU, for the oldest and the newest cards."""

import numpy as np
import pytest

from oocgbm_kernels import records
from oocgbm_kernels.cuda.compiler import COMPILER_OPTIONS, SOURCE_FOLDER, read_source
from oocgbm_kernels.cuda.kernels import histogram_shared_bytes

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="NVIDIA makes no compiler for this system")


def compile_errors(source, architecture, *options):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [option.encode() for option in (*COMPILER_OPTIONS, f"-arch=sm_{architecture}", *options)]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytes(1 + nvrtc.nvrtcGetProgramLogSize(program)[1])  # NVRTC writes into it, and Python shares single bytes
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return log.decode() if status else None


@pytest.mark.parametrize(("oldest_architecture", "columns", "value"), [(61, 16, "float"), (90, 32, "double")])
@pytest.mark.parametrize("file_name", sorted(path.name for path in SOURCE_FOLDER.glob("*.cu")))
def test_it_compiles(file_name, oldest_architecture, columns, value):
    # CUDA 13 has dropped the architectures before 75.
    architecture = min(number for number in nvrtc.nvrtcGetSupportedArchs()[1] if number >= oldest_architecture)
    assert compile_errors(read_source(file_name), architecture, f"-DCOLUMNS={columns}", f"-DVALUE={value}") is None


def test_half_a_group_fits_the_shared_memory_of_the_gtx_10_series():
    assert histogram_shared_bytes(16) <= 48 * 1024 < histogram_shared_bytes(32)


def test_cuda_and_numpy_agree_on_the_records():
    def check(structure, dtype):
        sizes = [f"static_assert(sizeof({structure}::{name}) == {dtype[name].itemsize});" for name in dtype.names]
        values = ", ".join(str(index) for index in range(len(dtype.names)))
        order = [f"static_assert({structure}{{{values}}}.{name} == {index});" for index, name in enumerate(dtype.names)]
        return "\n".join([f"static_assert(sizeof({structure}) == {dtype.itemsize});", *sizes, *order])

    names = ["Group", "Feature_Lane", "Route", "Move", "Bucket", "Node_Search", "Split", "Key_Range", "Key_Bucket"]
    names += ["Column", "Sparse_Chunk"]
    checks = [check(name.replace("_", ""), getattr(records, name.upper())) for name in names]
    assert compile_errors("\n".join([read_source("records.cuh"), *checks]), 90) is None
    assert compile_errors(read_source("records.cuh") + check("Cell", np.dtype([("gradient", "i8")])), 90) is not None
