import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_short_soak():
    """It also shows that a dead run's lock blocks nobody."""
    script = Path(__file__).parents[2] / "scripts" / "soak.py"
    result = subprocess.run([sys.executable, script, "--kills=2", "--seed=0"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {"kills: 2", "kills inside a checkpoint's write: 2", "failures: 0"} <= set(result.stdout.splitlines())
