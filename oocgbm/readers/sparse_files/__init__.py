"""Files of sparse matrices, as single cells come in: AnnData, Matrix Market with 10x's lists, and SciPy's .npz.

Each format has a module that returns a `StoredTable`. `entries` reads a matrix that is stored by row in place, and
sorts any other through a scratch file. `stored_columns` and `listed_entries` spare binning that sort where a file has a
column at a time. `annotated` gives a matrix its names and annotations.
"""
