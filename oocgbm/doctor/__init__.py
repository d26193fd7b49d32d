"""Examines the machine for `oocgbm doctor`.

Start at `examination.py`. Whatever can crash or hang, above all the GPU's driver, runs as a *probe* in a child process;
see `child.py`. `installation.py` finds the NVIDIA hardware and software, and `diagnosis.py` judges them.
"""
