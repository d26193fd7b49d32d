"""Text files: CSV, TSV and their relatives, and LibSVM.

Start at `shards`, which opens the files of a table. `dialect`, `header`, `first_rows` and `totals` find out how they
are written. To read, `streams` unpacks the bytes, `chunks` cuts them into whole records, `delimited` or `libsvm` parses
those, and `part` runs the threads. `records`, `fields` and `decimals` are the compiled loops.
"""
