import subprocess
import sys

from command_line import succeeded


def test_a_command_reads_text_without_importing_pandas_and_leaves_it_importable(tmp_path):
    (tmp_path / "data.csv").write_text("y,colour\n0,red\n1,blue\n")
    script = (
        "import gc, importlib.util, sys; from oocgbm.cli import main; "
        "print(main(), 'pandas' in sys.modules, gc.isenabled(), bool(importlib.util.find_spec('pandas')))"
    )
    command = [sys.executable, "-c", script, "bin", "data.csv", "-o", "store"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert succeeded(result).stdout.split() == ["0", "False", "True", "True"]
