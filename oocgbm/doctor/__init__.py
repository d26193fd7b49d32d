"""Examines the machine for `oocgbm doctor`.

Start at `examination.py`. A check that can crash or hang is a *probe* (`probes.py`), which `child.py` runs in a child
process. `installation.py` finds the NVIDIA cards and software, and `diagnosis.py` judges them.
"""
