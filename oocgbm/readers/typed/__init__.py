"""Readers of everything whose columns have types: binary files, and tables in memory.

Start at `table`, which says what a format implements. Each format has a module. `part` turns any such table into
batches, and `shard` cuts a file into pieces.
"""
