"""Installs a Windows Python under Wine, with the packages of the tests, and runs this checkout's code in it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath
from typing import Any

PROJECT = Path(__file__).resolve().parent.parent
# Later versions need functions that Wine 8 does not have.
_VERSION = "3.11"
_HOME = PureWindowsPath("C:/Python")

# dask waits for the wall clock to stand still between two calls. It does on Windows, which moves it every 15.6 ms.
_STARTUP = """\
import time


class SteppedClock:
    def __call__(self, nanoseconds=time.time_ns):
        return nanoseconds() // 15_625_000 * 0.015625


time.time = SteppedClock()
"""


def on_drive_z(path: Path) -> str:
    """Returns the name under which Wine shows a path of this machine."""
    return str(PureWindowsPath("Z:/", *path.resolve().parts[1:]))


class WinePython:
    """A Wine prefix in `folder`, with a Python that imports oocgbm from this checkout."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self.drive_c = self._folder / "prefix" / "drive_c"
        self._home = self.drive_c / _HOME.name
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | {
            "WINEPREFIX": str(self.drive_c.parent),
            "WINEDEBUG": "-all",
            # What is compiled for Windows must stay out of the checkout, where Linux's Python would find it.
            "PYTHONPYCACHEPREFIX": "C:\\compiled",
            "NUMBA_CACHE_DIR": "C:\\numba",
            "OPENBLAS_NUM_THREADS": "1",
            "WINEPATH": f"{_HOME};{_HOME / 'Library' / 'bin'}",
            # NumPy needs the C runtime that comes with Python, and LightGBM miscounts with Wine's own OpenMP.
            # The others would open windows and wait for a click.
            "WINEDLLOVERRIDES": "ucrtbase,vcomp140=n,b;mscoree=;mshtml=;winedbg.exe=",
        }

    def __enter__(self) -> "WinePython":
        if missing := [program for program in ("wine", "micromamba", "uv", "ld") if not shutil.which(program)]:
            sys.exit(f"this script needs {' and '.join(missing)} on the PATH")
        self.drive_c.parent.mkdir(parents=True, exist_ok=True)
        # Wine's services would inherit the pipes of the first command, and keep them open.
        self._quietly("wineserver", "--persistent")
        self._quietly("wine", "winecfg", "-v", "win10")
        self._install()
        return self

    def __exit__(self, *error: object) -> None:
        self._quietly("wineserver", "--kill")

    def start(self, *words: object, **options: Any) -> subprocess.Popen[bytes]:
        """Starts Python with these arguments. Its output is a pipe, since under Wine it cannot use a Linux file."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = ["wine", str(_HOME / "python.exe"), *map(str, words)]
        return subprocess.Popen(command, env=self._environment, **streams, **options)

    def run(self, *words: object, cwd: Path = PROJECT) -> int:
        """Runs Python with these arguments, shows its output, and returns its exit status."""
        with self.start(*words, cwd=cwd) as process:
            assert process.stdout
            while part := os.read(process.stdout.fileno(), 1 << 16):
                os.write(sys.stdout.fileno(), part)
        return process.returncode

    def _quietly(self, *command: str) -> None:
        nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(command, env=self._environment, check=False, **nowhere)

    def _add_random_numbers(self) -> None:
        """Adds a library that Wine 8 lacks and all Rust code needs. It only forwards to an older function."""
        library = self.drive_c / "windows" / "system32" / "bcryptprimitives.dll"
        if not library.exists():
            exports = self._folder / "exports.def"
            exports.write_text(f"LIBRARY {library.name}\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
            subprocess.run(["ld", "-m", "i386pep", "--shared", "--entry=0", "-o", library, exports], check=True)

    def _install(self) -> None:
        packages = self._home / "Lib" / "site-packages"
        if not (self._home / "python.exe").exists():
            place = ["--root-prefix", self._folder / "conda", "--prefix", self._home, "--platform", "win-64"]
            source = ["--override-channels", "--channel", "conda-forge", f"python={_VERSION}"]
            subprocess.run(["micromamba", "create", "--yes", "--quiet", *place, *source], check=True)
            # This folder would hide Lib, since Windows ignores case.
            shutil.rmtree(self._home / "lib", ignore_errors=True)
        target = ["--target", packages, "--python-platform", "windows", "--python-version", _VERSION]
        wanted = ["--requirements", PROJECT / "pyproject.toml", "--extra", "test", "--only-binary", ":all:"]
        subprocess.run(["uv", "pip", "install", "--quiet", "--python", sys.executable, *target, *wanted], check=True)
        self._add_random_numbers()
        sources = (on_drive_z(PROJECT / name) for name in (".", "kernels", "storage"))
        (packages / "stepped_clock.py").write_text(_STARTUP)
        (packages / "oocgbm.pth").write_text("\n".join([*sources, "import stepped_clock", ""]))
