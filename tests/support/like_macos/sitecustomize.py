"""On PYTHONPATH, this shows oocgbm a system like macOS. Other libraries see Linux as it is.

Each call that only macOS has is noted in the file that OOCGBM_TEST_CALLS names.
"""

import errno
import fcntl
import mmap
import os
import resource
import select
import sys
import types

ABSENT_NAMES = {
    os: "O_DIRECT O_TMPFILE copy_file_range fdatasync getxattr listxattr memfd_create pipe2 posix_fadvise "
    "posix_fallocate sched_getaffinity sched_setaffinity setxattr splice",
    mmap: "MADV_HUGEPAGE MAP_POPULATE",
    select: "epoll",
}
OWN_CALLS = {1048: "F_NOCACHE", 1051: "F_FULLFSYNC"}


def is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("oocgbm")


def replace_for_us(module, values):
    """A value of None makes the attribute absent."""

    def lookup(self, name):
        if name not in values or not is_ours(sys._getframe(1)):
            return types.ModuleType.__getattribute__(self, name)
        if values[name] is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return values[name]

    module.__class__ = type("Module", (types.ModuleType,), {"__getattribute__": lookup})


def refuse_linux_files(event, arguments):
    if event in ("open", "os.scandir", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys")):
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        if is_ours(frame):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])


def read_link(path):
    if os.fsdecode(path).startswith("/proc"):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
    return os.readlink(path)


def control(descriptor, command, *arguments):
    os.fstat(descriptor)
    with open(os.environ["OOCGBM_TEST_CALLS"], "a", encoding="ascii") as calls:
        print(OWN_CALLS[command], file=calls)


for module, names in ABSENT_NAMES.items():
    replace_for_us(module, dict.fromkeys(names.split()) | ({"readlink": read_link} if module is os else {}))
replace_for_us(sys, {"platform": "darwin"})
replace_for_us(fcntl, {"fcntl": control} | {name: number for number, name in OWN_CALLS.items()})
sys.addaudithook(refuse_linux_files)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
