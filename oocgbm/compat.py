"""Offers the names that scripts import from `lightgbm.compat`, which say what optional packages are installed."""

try:
    from pandas import CategoricalDtype as pd_CategoricalDtype
    from pandas import DataFrame as pd_DataFrame
    from pandas import Series as pd_Series
    from pandas import concat

    PANDAS_INSTALLED = True
except ImportError:
    # Scripts pass these classes to `isinstance`, and no object is an instance of the stand-in.
    pd_CategoricalDtype = pd_DataFrame = pd_Series = type("Absent", (), {})
    PANDAS_INSTALLED, concat = False, None

try:
    from sklearn.exceptions import NotFittedError as LGBMNotFittedError

    SKLEARN_INSTALLED = True
except ImportError:
    SKLEARN_INSTALLED, LGBMNotFittedError = False, ValueError

__all__ = [
    "PANDAS_INSTALLED",
    "SKLEARN_INSTALLED",
    "LGBMNotFittedError",
    "concat",
    "pd_CategoricalDtype",
    "pd_DataFrame",
    "pd_Series",
]
