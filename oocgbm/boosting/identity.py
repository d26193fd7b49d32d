"""What makes a run the same run, so that a checkpoint is resumed by no other."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import xxhash

from oocgbm.boosting.setup import Setup
from oocgbm.boosting.targets import cut_into_pieces
from oocgbm.params import Params

Identity = dict[str, dict[str, str]]
"""Under "parameters" their values, and under "data" a digest of each thing that is named."""

_OFF = "off"


def identify(setup: Setup, evaluated: Sequence[str]) -> Identity:
    """`evaluated` names the rows that metrics are computed on, in order."""
    data = {"the list of evaluated data sets": ", ".join(evaluated), "ignore_column": _digest([setup.ignored])}
    trees = setup.input_trees
    data["input_model"] = _digest(
        [part for tree in trees for part in (tree.split_feature, tree.threshold, tree.leaf_value)]
    )
    for number, ((store, targets, _), table) in enumerate(zip(setup.sets, setup.tables(), strict=True)):
        name = f"validation set {number}" if number else "the training data"
        columns = {"labels": targets.labels, "weights": targets.weights, "initial scores": targets.init_scores}
        for column, read in columns.items():
            data[f"the {column} of {name}"] = _digest_column(read, store.rows) if read else ""
        chosen = [_digest_column(selection.mask, store.rows) for selection in table.selections]
        data[f"the {'folds' if len(chosen) > 1 else 'choice of rows'} of {name}"] = " ".join(chosen)
        data[f"the store of {name}"] = store.fingerprint
    parameters = setup.model_parameters({})
    del parameters["num_iterations"]
    return {"parameters": parameters, "data": data}


def differences(before: Identity, now: Identity) -> list[str]:
    """In words. A parameter that an earlier release did not have stood at its default."""
    defaults = Params().for_model()
    changes = []
    for name in {**before["parameters"], **now["parameters"]}:
        old, new = (side["parameters"].get(name, defaults.get(name, _OFF)) for side in (before, now))
        if old != new:
            changes.append(f"{name} was {old or 'unset'} and is now {new or 'unset'}")
    changed = [
        name for name in {**now["data"], **before["data"]} if before["data"].get(name, "") != now["data"].get(name, "")
    ]
    return changes + ([f"there is a change in {', '.join(changed[:4])}"] if changed else [])


def _digest(arrays: Iterable[np.ndarray]) -> str:
    """Of the values alone, however they are cut into arrays."""
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, np.uint8 if array.dtype == bool else "<f8").data)
    return digest.hexdigest()


def _digest_column(read: Callable[[int, int], np.ndarray], rows: int) -> str:
    return _digest(read(piece.start, piece.stop) for piece in cut_into_pieces(range(rows)))
