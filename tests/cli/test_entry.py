import subprocess
import sys

import oocgbm
from command_line import call, launch, succeeded
from oocgbm.cli.commands import COMMANDS
from oocgbm.params import PARAMETERS


def test_a_command_reads_text_without_importing_pandas_and_leaves_it_importable(tmp_path):
    (tmp_path / "data.csv").write_text("y,colour\n0,red\n1,blue\n")
    script = (
        "import gc, importlib.util, sys; from oocgbm.cli import main; "
        "print(main(), 'pandas' in sys.modules, gc.isenabled(), bool(importlib.util.find_spec('pandas')))"
    )
    command = [sys.executable, "-c", script, "bin", "data.csv", "-o", "store"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert succeeded(result).stdout.split() == ["0", "False", "True", "True"]


def test_help_covers_every_command_and_parameter():
    overview = succeeded(call("--help")).stdout
    assert all(f"  {name} " in overview for name in COMMANDS)
    assert [succeeded(call("help", word)).stdout for word in ("help", "-h", "--help")] == [overview] * 3
    pages = "".join(succeeded(call(name, "-h")).stdout for name in (*COMMANDS, "config"))
    assert all(f"  {name}=" in pages for name in PARAMETERS)


def test_the_module_prints_its_version():
    assert succeeded(launch("--version")).stdout == f"oocgbm {oocgbm.__version__}\n"


def test_help_does_not_wait_for_the_heavy_libraries():
    program = "import sys, oocgbm.cli; oocgbm.cli.main(['train', '--help']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    loaded = set(printed.splitlines()[-1].split())
    assert "oocgbm.cli" in loaded
    assert not {"cupy", "dask", "numba", "pyarrow", "zarr"} & loaded
