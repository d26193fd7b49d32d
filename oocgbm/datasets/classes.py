"""Finds the classes of a run, and numbers them alike in the training data, the validation sets and `input_model`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.columns.labels import composed, list_classes, order_classes
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.runtime.progress import beat, log
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import ColumnReader, Renumbering, Targets

_BINARY_METRICS = ("auc", "average_precision", "binary_error", "binary_logloss")


class Labels(NamedTuple):
    """The labels of the training data or of a validation set."""

    targets: Targets
    rows: RowSelection
    classes: Sequence[str]
    """The texts that the labels 0, 1, ... stand for. It is empty if the labels were numbers."""

    def distinct(self, most: int) -> list[float]:
        """Return the distinct labels, ascending. The search stops once it has found more than `most`."""
        return _distinct_labels(self.targets.labels, self.rows, most)


def settle_classes(
    params: Params, sets: Sequence[Labels], of_model: Sequence[str]
) -> tuple[list[str], list[Renumbering | None]]:
    """Return the names of the run's classes, and for each set how to renumber its labels (None for no change).

    `sets` holds the training data and then the validation sets. `of_model` holds the class names of `input_model`.
    """
    has_classes = params.objective == "binary" or params.num_class > 1
    classes = composed(of_model) if has_classes or sets[0].classes else []
    owner = "input_model" if classes else "the training data"
    if sets[0].classes and not classes:
        classes = _training_classes(params, sets[0])
    renumberings = [_renumber_by_name(labels, classes, owner) for labels in sets]
    numerical = [labels for labels in sets if not labels.classes]
    if params.objective == "binary" and numerical:
        if pair := _binary_pair(numerical, classes):
            log.info("The label %.15g is class 0, and %.15g is class 1", *pair)
            by_rank = Renumbering(np.array(pair), np.arange(2.0))
            return _names(pair), [renumbering or by_rank for renumbering in renumberings]
    elif metrics := [metric for metric in params.metric if metric in _BINARY_METRICS]:
        for labels in numerical:
            _check_both_signs(labels, metrics[0])
    return classes, renumberings


def check_early_stopping(watched: Sequence[str], validation: Targets, rows: RowSelection) -> None:
    """Refuse `auc` or `average_precision` among early stopping's `watched` metrics, if `rows` have only one class."""
    for metric in (metric for metric in watched if metric in ("auc", "average_precision")):
        if len(_distinct_labels(lambda start, stop: 1.0 * (validation.labels(start, stop) > 0), rows, 1)) == 1:
            raise InputError(
                f"{validation.name} has only one class to validate on, so {metric} is always 1, and early "
                "stopping would keep one round; add rows of the other class, or choose another metric"
            )


def _distinct_labels(read: ColumnReader, rows: RowSelection, most: int) -> list[float]:
    found: set[float] = set()
    for labels in rows.values(read):
        beat()
        found.update(np.unique(labels[~np.isin(labels, list(found))])[: most + 1].tolist())
        if len(found) > most:
            break
    return sorted(found)


def class_reader(read: ColumnReader, rows: RowSelection, classes: int) -> ColumnReader:
    """Wrap the label reader `read` to give class numbers below `classes`, for stratified folds. It refuses no label."""
    if len(labels := _distinct_labels(read, rows, classes)) == classes:
        return Renumbering(np.array(labels), np.arange(classes, dtype=np.int32)).reader(read)
    return lambda start, stop: np.ceil(read(start, stop)).clip(0, classes - 1).astype(np.int32)


def _names(numbers: Sequence[float]) -> list[str]:
    return [f"{number:.15g}" for number in numbers]


def _classes_in_use(labels: Labels) -> list[str]:
    numbers = set(labels.distinct(len(labels.classes)))
    return [text for number, text in enumerate(composed(labels.classes)) if number in numbers]


def _training_classes(params: Params, training: Labels) -> list[str]:
    """Return the classes of text labels. If their number does not suit the objective, drop those that no row has."""
    needed = max(params.num_class, 2)
    if len(training.classes) == needed:
        return composed(training.classes)
    if len(classes := _classes_in_use(training)) == needed:
        return order_classes(classes)
    if len(classes) == 1:
        raise InputError(f"{training.targets.name}: every label is {quote(classes[0])}, but two classes are needed")
    given = f"objective={params.objective}" if params.num_class == 1 else f"num_class={params.num_class}"
    remedy = "objective=binary" if len(classes) == 2 else f"objective=multiclass num_class={len(classes)}"
    raise InputError(
        f"{training.targets.name}: the labels are text, with the {len(classes):,} classes {list_classes(classes)} "
        f"(letter case aside), which does not go with {given}; give {remedy}, or name another column with label="
    )


def _renumber_by_name(labels: Labels, classes: list[str], owner: str) -> Renumbering | None:
    texts = composed(labels.classes)
    if texts == classes[: len(texts)]:
        return None
    numbers = {text: number for number, text in enumerate(classes)}
    if not numbers.keys() >= set(in_use := _classes_in_use(labels)):
        unknown = next(text for text in in_use if text not in numbers)
        raise InputError(
            f"the labels of {labels.targets.name} are {list_classes(in_use)}, but those of {owner} are "
            f"{list_classes(classes) if classes else 'numbers'}; correct {quote(unknown)}, or leave its rows out"
        )
    return Renumbering(np.arange(float(len(texts))), np.array([numbers.get(text, 0) for text in texts], np.float64))


def _binary_pair(sets: Sequence[Labels], classes: list[str]) -> list[float]:
    """Return the two numeric labels that `objective=binary` takes for class 0 and 1, or [] if "above 0" means class 1.

    `classes` holds the class names already known from `input_model` or from text labels, if any.
    """
    found = [labels.distinct(2) for labels in sets]
    if len(found[0]) > 2 and not classes and _are_amounts(sets[0]):
        return []
    for labels, some in zip(sets, found, strict=True):
        are_fractions = len(some) == 2 and (some[0] > 0) == (some[1] > 0) and not all(map(float.is_integer, some))
        if len(some) > 2 or are_fractions:
            raise InputError(
                f"{labels.targets.name}: objective=binary needs two classes, but the labels include "
                f"{list_classes(_names(some))}. For more classes give objective=multiclass, and for probabilities "
                "objective=cross_entropy; leave out a code for missing with rows=label!=CODE, or with missing_values "
                "and missing_label=skip; or write the labels as 0 and 1"
            )
    every = sorted({label for some in found for label in some})
    if all(text.removeprefix("-").isdecimal() for text in classes) and set(_names(every)) <= set(classes):
        return [float(text) for text in classes]
    by_sign = [[label > 0 for label in some] for some in (*found, every)]
    if by_sign[-1] == [False, True] or ({-1, 0, 1}.issuperset(every) and [False, False] not in by_sign[:-1]):
        return []
    if len(every) == 2 and not classes:
        return every
    seen = [f"{labels.targets.name} has {list_classes(_names(some))}" for labels, some in zip(sets, found, strict=True)]
    seen += [f"the classes are {list_classes(classes)}"] if classes else []
    raise InputError(
        f"objective=binary cannot tell which label is the positive one: {', but '.join(seen)}; "
        "write the labels as 0 and 1"
    )


def _are_amounts(labels: Labels) -> bool:
    """Return whether labels with three or more values are quantities, for which `objective=binary` learns "above 0".

    Counts are quantities. Probabilities are not, nor are two classes plus a code for missing, such as 0, 1 and -9.
    """
    lowest, highest = np.inf, -np.inf
    negatives: set[float] = set()
    counts = np.zeros(3, np.int64)  # how many labels are 0, 1 and 2
    for values in labels.rows.values(labels.targets.labels):
        beat()
        lowest, highest = min(lowest, values.min()), max(highest, values.max())
        counts += [np.count_nonzero(values == label) for label in range(3)]
        if len(below := values[values < 0]) and len(negatives) < 2:
            negatives |= {below.min(), below.max()}
    # PLINK writes 0 for missing beside 1 and 2. In a count that ends at 2, 0 is the commonest.
    is_plink_coded = counts.sum() == labels.rows.count and counts[0] <= counts[1:].max()
    return bool(lowest <= 0 < highest and (lowest < 0 or highest > 1) and len(negatives) != 1 and not is_plink_coded)


def _check_both_signs(labels: Labels, metric: str) -> None:
    """Refuse labels with just two values, both positive or neither, which the binary `metric` takes for one class."""
    if len(some := labels.distinct(2)) == 2 and (some[0] > 0) == (some[1] > 0):
        raise InputError(
            f"{labels.targets.name}: metric={metric} takes the labels above 0 as positive, but "
            f"{'all' if some[0] > 0 else 'none'} are: {list_classes(_names(some))}; "
            "give objective=binary, write the labels as 0 and 1, or choose another metric"
        )
