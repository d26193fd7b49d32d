"""Files of sparse matrices, as single cells come in: AnnData, Matrix Market with 10x's lists, and SciPy's .npz.

Each format has a module that returns a `StoredTable`. `entries` reads a matrix that is stored by row in place, and
sorts any other through a scratch file. `annotated` gives a matrix its names and annotations.
"""
