"""Examines the machine for `oocgbm doctor`.

Start at `examination.py`. Whatever can crash or hang, above all the GPU's driver, is one of the `probes.py`, which
`child.py` runs in a child process. `installation.py` finds the NVIDIA cards and software; `diagnosis.py` judges them.
"""
