"""`Dataset`: a store, or data that is binned into one when first needed, with the rows and columns that a run uses.

Start at `dataset.py` and `fields.py` for the public interface, and `base.py` for how the store is opened. The modules
here may call a Dataset's underscore methods. Other folders use the functions of `freezing.py`, `subset.py`, `folds.py`
and `access.py`.
"""
