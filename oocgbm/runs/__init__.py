"""A run from start to end: its session, loop, checkpoints and recovery. Start at `opening`."""
