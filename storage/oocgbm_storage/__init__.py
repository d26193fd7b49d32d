"""The on-disk format of binned tables."""
