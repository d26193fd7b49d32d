"""Examines the machine for `oocgbm doctor`. Whatever can crash or hang, the driver above all, runs in a child."""
