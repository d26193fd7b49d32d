import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from oocgbm.files.output import atomic_output

STALLED_WRITER = """
import sys
from oocgbm.files.output import atomic_output
with atomic_output("out.txt") as temporary:
    temporary.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_partial_file_of_a_killed_run_goes_and_that_of_a_live_one_stays():
    def partial_files_after_a_write():
        with atomic_output("out.txt") as temporary:
            temporary.write_text("whole")
        return [path.read_text() for path in Path().glob(".*.partial")]

    with subprocess.Popen([sys.executable, "-c", STALLED_WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline()
        assert partial_files_after_a_write() == ["half"]
        run.kill()
    assert partial_files_after_a_write() == []


def test_the_partial_file_of_another_machine_stays_until_it_has_been_idle_for_a_day():
    recent, idle = (Path(f".{name}.oocgbm-00000000-999999999-0123abcd.partial") for name in "ab")
    users = Path(".out.txt.0123abcd.partial")
    for path in (recent, idle, users):
        path.touch()
    for path in (idle, users):
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    with atomic_output("out.txt") as temporary:
        temporary.write_text("new")
    assert set(Path().glob(".*.partial")) == {recent, users}
