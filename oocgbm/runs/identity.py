"""Identifies a run by its parameters and data, so that no other run resumes its checkpoint."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import xxhash

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.params import Params
from oocgbm.params.recorded import recorded_binning
from oocgbm.training_data.targets import cut_rows

Identity = dict[str, dict[str, str]]
"""A run's parameters under "parameters", and a digest of each input under "data". Checkpoints store both.

An absent key stands for "", so a key that a later release adds must be "" for a run that does not use it.
"""

_MOST_NAMED = 4
_TREE_FIELDS = ("split_feature", "threshold", "decision_type", "left_child", "right_child", "leaf_value")
_WORDS = {"evaluated": "the list of evaluated data sets", "init_scores": "initial scores", "rows": "choice of rows"}


def identify(params: Params, spec: RunSpec, evaluated: Sequence[str]) -> Identity:
    """Return the run's identity. `evaluated` names the data sets that metrics are computed on, in order."""
    trees = spec.input_trees
    parts = [getattr(tree, name) for tree in trees for name in _TREE_FIELDS]
    parts += [tree.cat_threshold for tree in trees if tree.cat_threshold is not None]
    data = {
        "evaluated": ", ".join(evaluated),
        "ignore_column": _digest([spec.data.ignored_features]),
        "input_model": _digest(parts),
    }
    for number, (store, targets, _, queries, _) in enumerate(spec.data.sets):
        columns = {"labels": targets.labels, "weights": targets.weights, "init_scores": targets.init_scores}
        for column, read in columns.items():
            data[f"{column}/{number}"] = _digest_column(read, store.rows) if read else ""
        chosen = [_digest_column(selection.mask, store.rows) for selection in spec.data.selections(number)]
        data[f"{'folds' if len(chosen) > 1 else 'rows'}/{number}"] = " ".join(chosen)
        data[f"queries/{number}"] = queries.digest() if queries else ""
        data[f"store/{number}"] = store.fingerprint
    parameters = params.updated(recorded_binning(spec.data.store)).for_model()
    del parameters["num_iterations"]
    return {"parameters": parameters, "data": data}


def differences(before: Identity, now: Identity) -> list[str]:
    """Describe how two runs differ. A parameter that an earlier release did not save counts as its default."""
    defaults = Params().for_model()
    changes = []
    for name in {**before["parameters"], **now["parameters"]}:
        old, new = (side["parameters"].get(name, defaults.get(name, "off")) for side in (before, now))
        if old != new:
            changes.append(f"{name} was {old or 'unset'} and is now {new or 'unset'}")
    old_data, new_data = before["data"], now["data"]
    keys = [key for key in new_data | old_data if old_data.get(key, "") != new_data.get(key, "")]
    if keys:
        changes.append(f"there is a change in {', '.join(map(_in_words, keys[:_MOST_NAMED]))}")
    if "rows/0" in keys and "valid_rows" in new_data["evaluated"]:
        changes.append("a run that trained on its valid_rows too needs allow_overlap=true")
    if any(key.startswith(("rows/", "folds/")) for key in keys):
        changes.append("a run whose row numbers did not count skipped rows needs row_numbers=stored")
    return changes


def _in_words(key: str) -> str:
    part, _, number = key.partition("/")
    words = _WORDS.get(part, part)
    if not number:
        return words
    return f"the {words} of {'the training data' if number == '0' else f'validation set {number}'}"


def _digest(arrays: Iterable[np.ndarray]) -> str:
    """Return a hash of the values that does not depend on how they are cut into arrays."""
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, np.uint8 if array.dtype == bool else "<f8").data)
    return digest.hexdigest()


def _digest_column(read: Callable[[int, int], np.ndarray], rows: int) -> str:
    return _digest(read(piece.start, piece.stop) for piece in cut_rows(range(rows)))
