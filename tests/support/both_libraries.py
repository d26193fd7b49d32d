"""Runs a line of a script under LightGBM and under oocgbm, and compares what the two give or raise.

A line is statements separated by `;`, and ends with the expression to compare. It sees the library as `lgb`, the
tables of this module, and the methods of `Objects` as functions.
"""

import ast
import copy
import dataclasses
import functools
import importlib
import inspect
import json
import pickle
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse
from matplotlib.axes import Axes
from sklearn.base import clone
from sklearn.model_selection import KFold

import oocgbm

ROWS = 240
_RANDOM = np.random.default_rng(0)
X = np.column_stack([_RANDOM.integers(0, 12, (ROWS, 2)), _RANDOM.integers(0, 4, ROWS), np.ones(ROWS)])
Y = X[:, 0] / 3 - X[:, 1] / 7 + (X[:, 2] == 2) + _RANDOM.normal(size=ROWS)
YES, KINDS = (Y > 1.2).astype(int), np.digitize(Y, [0.5, 2])
W, SCORES, GROUP = _RANDOM.uniform(0.5, 2, ROWS), _RANDOM.normal(size=(ROWS, 3)), [40, 80, 120]
Y, W = (values.astype(np.float32).astype(float) for values in (Y, W))  # LightGBM would round them.
FRAME = pd.DataFrame(X, columns=list("abcd"))
TOWNS = FRAME.assign(c=pd.Categorical.from_codes(X[:, 2].astype(int), list("wxyz")))
FOLDS = [(np.arange(120), np.arange(120, ROWS)), (np.arange(120, ROWS), np.arange(120))]
P = {"verbosity": -1, "num_leaves": 4, "num_threads": 1, "device_type": "cpu"}
BINARY, MULTI = P | {"objective": "binary"}, P | {"objective": "multiclass", "num_class": 3}
E = {"n_estimators": 3, "num_leaves": 4, "verbosity": -1, "n_jobs": 1, "device_type": "cpu"}


def squares(scores, data):
    return scores - data.get_label(), np.ones(len(scores))


def worst(predictions, data):
    return "worst", float(np.abs(predictions - data.get_label()).max()), False


class Objects:
    """The objects that many lines start from, made with one library."""

    def __init__(self, library):
        self._lgb = library

    def data(self, table=X, label=Y, **arguments):
        return self._lgb.Dataset(table, label, **{"params": {"verbosity": -1}} | arguments)

    def full(self, **arguments):
        return self.data(weight=W, group=GROUP, init_score=SCORES, **arguments)

    def trained(self, params=P, label=Y, rounds=3, table=X, **arguments):
        """A Booster that was validated on the first 100 rows."""
        data = self.data(table, label)
        valid = data.create_valid(table[:100], label[:100])
        return self._lgb.train(params, data, rounds, **{"valid_sets": [valid]} | arguments)

    def model(self, kind="regression"):
        return self._lgb.Booster(model_str=_model_text(kind))

    def stepped(self, params=P, label=Y):
        data = self.data(label=label)
        booster = self._lgb.Booster(params, data).add_valid(data.create_valid(X[:100], label[:100]), "first")
        booster.update()
        return booster

    def crossed(self, params=P, label=Y, rounds=3, **arguments):
        return self._lgb.cv(params, self.data(label=label), rounds, **{"folds": FOLDS} | arguments)

    def seen(self, look, run=None, **arguments):
        """What `look(env)` gives in a callback of each round of `run`, by default `trained`."""
        views = []
        (run or self.trained)(callbacks=[lambda env: views.append(copy.deepcopy(look(env)))], **arguments)
        return views

    def rows(self, table):
        class Rows(self._lgb.Sequence):
            def __getitem__(self, rows):
                return table[rows]

            def __len__(self):
                return len(table)

        return Rows()


@functools.cache
def _model_text(kind):
    params, label, table = {
        "regression": (P, Y, X),
        "binary": (BINARY, YES, FRAME),
        "multiclass": (MULTI, KINDS, X),
        "categories": (P | {"min_data_per_group": 5}, Y, TOWNS),
    }[kind]
    return lightgbm.train(params, lightgbm.Dataset(table, label), 4).model_to_string()


def lines(text):
    """The lines of `text` without comments. An indented line continues the one before."""
    return [line for line in text.replace("\n    ", " ").splitlines() if line and not line.startswith("#")]


def run(line, library):
    objects = Objects(library)
    names = {name: getattr(objects, name) for name in vars(Objects) if not name.startswith("_")}
    tools = (copy, dataclasses, importlib, inspect, json, pickle, clone, KFold, Path)
    names |= globals() | {tool.__name__: tool for tool in tools} | {"lgb": library, "pa": pa, "pl": pl}
    *statements, last = ast.parse(line).body
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(compile(ast.Module(statements, []), "<line>", "exec"), names)
        return eval(compile(ast.Expression(last.value), "<line>", "eval"), names)


def outcome(line, library):
    """What the line gives, or the exception that it raises."""
    try:
        return run(line, library)
    except (NameError, SyntaxError):
        raise
    except Exception as error:
        return error


def difference(ours, theirs, place="the result"):
    """Where `ours` first differs from `theirs` in type, dtype, shape or value, or None."""
    if isinstance(theirs, Exception):
        kind = oocgbm.basic.LightGBMError if type(theirs) is lightgbm.basic.LightGBMError else type(theirs)
        return None if isinstance(ours, kind) else f"{place} is {ours!r:.300}, not {theirs!r}"
    if _kind(ours) != _kind(theirs):
        return f"{place} is a {_kind(ours)}, not a {_kind(theirs)}: {ours!r:.300} and {theirs!r:.300}"
    if (parts := _parts(theirs)) is None:
        return None if _are_equal(ours, theirs) else f"{place} is {ours!r:.300}, not {theirs!r:.300}"
    if (our_parts := _parts(ours)).keys() != parts.keys():
        return f"{place} has {[*our_parts.keys() - parts.keys()]}, and lacks {[*parts.keys() - our_parts.keys()]}"
    found = (difference(our_parts[key], part, f"{place}[{key!r}]") for key, part in parts.items())
    return next(filter(None, found), None)


def _kind(value):
    """The value's type. NumPy's float64 and OrderedDict count as their bases, which the manual says."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array of shape {value.shape}"
    for base in (float, dict):
        if isinstance(value, base):
            return base.__name__
    return "Dataset" if isinstance(value, oocgbm.Dataset) else type(value).__name__.replace("OOCGBM", "LGBM")


def _parts(value):
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, pd.DataFrame):
        return {"columns": list(value.columns), **dict(value.items())}
    if isinstance(value, pd.Series):
        return {"dtype": str(value.dtype), "index": value.index.tolist(), "values": value.tolist()}
    if scipy.sparse.issparse(value):
        return {"values": value.toarray()}
    if isinstance(value, Axes):
        heights = [(bar.get_width(), bar.get_height()) for bar in value.patches]
        titles = value.get_title(), value.get_xlabel(), value.get_ylabel()
        return {"titles": titles, "bars": np.array(heights), "lines": [line.get_xydata() for line in value.lines]}
    return None


def _are_equal(ours, theirs):
    if isinstance(theirs, float) or (isinstance(theirs, np.ndarray) and theirs.dtype.kind == "f"):
        return np.allclose(ours, theirs, rtol=2e-5, atol=1e-6, equal_nan=True)
    if type(theirs).__module__.startswith("lightgbm"):
        return True  # The lines compare such an object through its methods.
    return np.array_equal(ours, theirs) if isinstance(theirs, np.ndarray) else bool(ours == theirs)
