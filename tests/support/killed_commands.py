"""Runs commands that kill themselves at a chosen step, in forks of one process that has loaded the kernels."""

import contextlib
import json
import subprocess
import sys

# For each line of input, a forked command kills itself before that many changes to the file system.
_KILL_AT_STEP = """
import itertools, json, os, pathlib, signal, sys
from oocgbm.cli import main, rewrite
os.fsync = os.fstat  # A kill loses nothing that has been written, synced or not.
quiet = ["verbosity=-1", "num_threads=1"]
for name, text in {"a": "y,id,x\\n1,a,2\\n", "b": "y,id,x\\n5,c,-3\\n", "c": "y,id,z\\n1,a,5\\n5,c,6\\n"}.items():
    pathlib.Path(f"{name}.csv").write_text(text)
for words in ("bin a.csv id_column=id", "bin b.csv append=true", "bin c.csv append=columns"):
    assert main([*words.split(), "-o", "warm", *quiet]) == 0
for line in sys.stdin:
    words, last = json.loads(line)
    if os.fork() == 0:
        steps = itertools.count()
        def step(real):
            return lambda *arguments, **options: (
                next(steps) == last and os.kill(os.getpid(), signal.SIGKILL) or real(*arguments, **options)
            )
        for name in ("mkdir", "link", "replace", "unlink", "rmdir"):
            setattr(os, name, step(getattr(os, name)))
        os._exit(main([*words, *quiet]))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@contextlib.contextmanager
def killer(folder):
    """Gives a function that runs a command, kills it at a step, and returns its exit status."""
    command = [sys.executable, "-c", _KILL_AT_STEP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder) as process:

        def run(*words, step):
            print(json.dumps([list(map(str, words)), step]), file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield run
