"""Copies LightGBM's binary Dataset into a store. Its rows are binned already, so neither pass of binning is needed.

Start at `importing`. `parameters` says what the parameters of binning mean for such a file.
"""
