"""Turns a table into a store of bins, in two passes over the input.

Start at `build`, which opens the input, and `steps`, which orders the work. `passes` reads the input, `feature_bins`
applies the rules in `edges`, `rows` handles the columns that are not binned, and `appending` grows a finished store.
`lightgbm` copies a binary Dataset of LightGBM, which is binned already.
"""
