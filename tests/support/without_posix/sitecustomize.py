"""On PYTHONPATH, this takes from oocgbm what Windows lacks, in the process and in any that it spawns.

Other libraries keep it all, since they know that they are on POSIX.
"""

import builtins
import errno
import mmap
import os
import select
import signal
import sys
import warnings

import psutil

ABSENT_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios"}
ABSENT_NAMES = {
    os: "O_CLOEXEC O_DIRECT O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_TMPFILE chown copy_file_range fchmod fdatasync "
    "fork getegid getloadavg getpgid getuid killpg lockf mkfifo nice posix_fadvise posix_fallocate pread preadv "
    "pwrite pwritev readv register_at_fork sched_getaffinity sendfile setsid statvfs sync sysconf uname wait4 writev",
    signal: "SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGUSR1 SIGUSR2 SIGXCPU alarm pause "
    "pthread_kill pthread_sigmask setitimer siginterrupt",
    mmap: "MADV_DONTNEED MADV_HUGEPAGE MAP_ANONYMOUS MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
    select: "epoll poll",
}


def is_ours(module_globals):
    return (module_globals or {}).get("__name__", "").startswith("oocgbm")


def hide(module, names):
    hidden = {name: vars(module).pop(name) for name in names if name in vars(module)}

    def lookup(name):
        if name not in hidden or is_ours(sys._getframe(1).f_globals):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return hidden[name]

    module.__getattr__ = lookup


def import_if_present(name, module_globals=None, *arguments, real=builtins.__import__, **options):
    if name in ABSENT_MODULES and is_ours(module_globals):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return real(name, module_globals, *arguments, **options)


def replace_unless_open(source, destination, real=os.replace):
    if {file.path for file in psutil.Process().open_files()} & set(map(os.path.realpath, (source, destination))):
        raise PermissionError(errno.EACCES, "The file is being used by another process", source)
    real(source, destination)


for module, names in ABSENT_NAMES.items():
    hide(module, names.split())
builtins.__import__ = import_if_present
os.replace = replace_unless_open
# With PYTHONWARNDEFAULTENCODING: Windows would open such a file in its own code page.
warnings.filterwarnings("ignore", category=EncodingWarning)
warnings.filterwarnings("error", category=EncodingWarning, module="oocgbm")
