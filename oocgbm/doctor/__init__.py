"""Examines the machine for `oocgbm doctor`.

Start at `examination.py`. In this folder, a *probe* is a check that can crash or hang (`probes.py`), so `child.py` runs
it in a child process. `installation.py` finds the NVIDIA cards and software, and `diagnosis.py` judges them.
"""
