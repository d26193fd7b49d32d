"""Turns files, arrays and frames into batches of rows, for binning and prediction alike.

Start at `source`, which defines what every input becomes, and at `inputs.open_source`, the way in. `folders/` finds the
files, `formats` tells them apart, `text/` and `typed/` read them, and `files` joins them into one table. `objects/`
takes input from Python, and `values/` says what cells mean.

To add a file format, write one module in `typed/` with a subclass of `typed.table.StoredTable`, and return it from
`formats.find_opener`.
"""
