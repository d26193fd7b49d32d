"""Stops a run in the middle of a scan, in a test's process or in one that it starts."""

import signal
import time
import types

from oocgbm.runs.session import Session
from oocgbm.runtime import stopping
from oocgbm_kernels.cpu.kernels import CpuKernels


def interrupt_a_scan(cause, patch=setattr):
    """At the second page of round 4, raise the signal named `cause`, or for "time_limit" let a year pass.

    Every page from then on prints a line.
    """
    rounds, pages, boost, build = [], [], Session.boost, CpuKernels.build_histograms

    def building(*arguments):
        if len(rounds) >= 4:
            pages.append(None)
        if len(pages) >= 2:
            print("page", flush=True)
            if cause == "time_limit":
                patch(stopping, "time", types.SimpleNamespace(monotonic=lambda: time.monotonic() + 365 * 86400))
            else:
                signal.raise_signal(signal.Signals[cause])
        build(*arguments)

    patch(Session, "boost", lambda session: rounds.append(None) or boost(session))
    patch(CpuKernels, "build_histograms", building)
