"""Readers of everything whose columns have types: binary files, and tables in memory.

Start at `table`, which says what a format implements. Each format has a module. `part` and `shard` do the rest.
"""
