"""Makes the folds of `cv`: from single rows, from rows that share a query or a `groups` id, or from given lists."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.datasets.classes import class_reader
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.dealing import OUTSIDE, Dealer, QueryDealer, count_shared_queries, deal_groups
from oocgbm.datasets.events import signed_times
from oocgbm.datasets.fold_columns import IdColumn
from oocgbm.datasets.freezing import name_of, queries_of
from oocgbm.datasets.row_choice import choose_indices, count_reached, read_lines, stored_rows
from oocgbm.datasets.subset import rows_of_run
from oocgbm.errors import InputError, MissingAttributeError, ParameterError
from oocgbm.files.locations import locate
from oocgbm.params import Params
from oocgbm.params.kinds import RANKING_OBJECTIVES
from oocgbm.runtime.progress import log
from oocgbm.selection import RowRule, RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.sets import RANKING_METRICS
from oocgbm.training_data.targets import ColumnReader
from oocgbm_storage.locations import Location

Split = tuple[RowSelection, RowSelection]
"""The rows that a fold trains on and the rows that it holds out, as row numbers of the store."""

_NEVER_HELD_OUT = -1
_MOST_FOLDS = 2**15 - 1


def make_folds(data: Dataset, params: Params, *, folds: Any = None, groups: Any = None, seed: int = 0) -> list[Split]:
    """Return each fold's training and test rows, out of those that `params.rows` selects in `data`.

    `folds` and `groups` are as for `cv`. Their row numbers and ids refer to all of `data`, whatever `rows` selects.
    """
    _refuse_two_ways(params, folds, groups)
    in_use, _ = rows_of_run(data, params)
    rows, queries, shuffle_seed = in_use._rows_in_store(), queries_of(in_use), seed % 2**32 if params.shuffle else None
    if (splits := _users_folds(data, in_use, params, folds, groups, shuffle_seed)) is not None:
        if not params.allow_overlap:
            _check_leaks(splits, queries, params)
        return splits
    if queries is None:
        return _dealt_folds(in_use, params, shuffle_seed)
    # LightGBM never shuffles queries, so the default seed gives its folds.
    return _splits(QueryDealer(queries, rows, params.nfold, shuffle_seed or None).folds_of, range(params.nfold), rows)


def _users_folds(
    data: Dataset, in_use: Dataset, params: Params, folds: Any, groups: Any, seed: int | None
) -> list[Split] | None:
    """Make folds of `in_use`, the run's rows of `data`, by `folds`, `groups`, files or columns, or else None."""
    rows, input_rows = in_use._rows_in_store(), data._input_rows()

    def for_rows_in_use(values: np.ndarray, subject: str) -> np.ndarray:
        if (values := input_rows.without_skipped(values)).shape != (data.num_data(),):
            found = f"{len(values):,} values" if values.ndim == 1 else f"shape {values.shape}"
            skips = f"; {input_rows.describe()}" if input_rows.may_have_gaps else ""
            raise InputError(f"{subject} has {found}, but needs one for each of the {input_rows.count:,} rows{skips}")
        return values if in_use is data else rows.gather(partial(data._rows_in_store().spread, _reader(values)))

    if params.fold_column:
        column = IdColumn(in_use, params, "fold_column")
        folds = _ranked_folds([value.encode() for value in column.values[: _MOST_FOLDS + 1]], column.subject)
        return _numbered_folds(column.reader_of(folds), folds, rows, column.subject, params)
    if params.fold_group:
        column = IdColumn(in_use, params, "fold_group")
        if folds is None:
            return _splits(column.dealt(params.nfold, seed), range(params.nfold), rows)
        groups = rows.gather(column.numbers)
    elif params.group_file is not None:
        groups = for_rows_in_use(_read_ids(locate(params.group_file, params))[0], f"group_file={params.group_file}")
    elif groups is not None:
        groups = for_rows_in_use(np.asarray(groups), "groups")
    if _is_splitter(folds):
        if groups is None and (sizes := in_use.get_group()) is not None:
            groups = np.arange(len(sizes)).repeat(sizes)
        # A splitter only counts the rows of X.
        pairs = _pairs(folds.split(X=np.empty((rows.count, 0)), y=in_use._whole_column("label"), groups=groups))
        return _given_folds(pairs, InputRows("the data", rows.count, rows.count), rows)
    if folds is not None:
        counted, pairs = input_rows, _pairs(folds)
        if input_rows.may_have_gaps:
            # Folds nearly always reach the last row, which shows how many rows they count.
            listed = list(pairs)
            length = max(count_reached(indices) for pair in listed for indices in pair)
            counted = input_rows.counted_as(params.row_numbers or input_rows.numbering_of(length), "folds")
            pairs = iter(listed)
        return _given_folds(pairs, counted, data._rows_in_store(), None if in_use is data else rows)
    if params.fold_file is not None:
        (codes, ids), subject = _read_ids(locate(params.fold_file, params)), f"fold_file={params.fold_file}"
        folds = for_rows_in_use(_ranked_folds(ids, subject)[codes], subject)
        return _numbered_folds(partial(rows.spread, _reader(folds), fill=OUTSIDE), folds, rows, subject, params)
    return None if groups is None else _grouped_folds(groups, rows, params.nfold, seed)


def _check_leaks(splits: list[Split], queries: Queries | None, params: Params) -> None:
    for fold, (train, test) in enumerate(splits):
        if shared := (train & test).count:
            # The caller has listed these very rows on both sides, which LightGBM accepts too.
            log.warning("fold %d trains on %s of the rows that it is tested on", fold, f"{shared:,}")
    for fold, split in enumerate(splits):
        if queries is not None and (shared := count_shared_queries(queries, *split)):
            problem = (
                f"fold {fold} both trains and is tested on {shared:,} of the queries, so its metrics will flatter the "
                "model; the default folds, and splitters such as GroupKFold, keep each query whole"
            )
            if params.objective in RANKING_OBJECTIVES or set(params.metric) & set(RANKING_METRICS):
                raise ParameterError(f"{problem}, and allow_overlap=true accepts these folds")
            # Nothing else in the run uses the queries, so the query column may only be an id.
            log.warning("%s", problem)
            return


def _is_splitter(folds: Any) -> bool:
    return hasattr(folds, "split") and not isinstance(folds, str | bytes)


def _refuse_two_ways(params: Params, folds: Any, groups: Any) -> None:
    ways = {"folds": folds, "fold_file": params.fold_file, "fold_column": params.fold_column or None}
    ways |= {"groups": groups, "group_file": params.group_file, "fold_group": params.fold_group or None}
    given = [name for name, value in ways.items() if value is not None]
    if _is_splitter(folds) and not (params.fold_file or params.fold_column):
        given.remove("folds")  # A splitter is given the groups, so it may come with them.
    if len(given) > 1:
        raise ParameterError(f"{given[0]} and {given[1]} both decide the folds: give one of them")


def _dealt_folds(data: Dataset, params: Params, seed: int | None) -> list[Split]:
    rows, nfold = data._rows_in_store(), params.nfold
    if nfold > rows.count:
        raise ParameterError(f"nfold={nfold} is more than the {rows.count:,} rows")
    is_stratified = params.stratified and data._has_column("label")
    if is_stratified and params.is_survival:
        times = signed_times(data._column_reader("label"), name_of(data), data, data._constructed(), params)
        dealer = Dealer(rows, lambda start, stop: 1 - np.signbit(times(start, stop)).astype(np.int32), 2, nfold, seed)
    elif is_stratified and _has_classes(data, params):
        classes = max(params.num_class, 2)
        dealer = Dealer(rows, class_reader(data._column_reader("label"), rows, classes), classes, nfold, seed)
    else:
        dealer = Dealer(rows, lambda start, stop: np.zeros(stop - start, np.int32), 1, nfold, seed)
    for scarce in np.flatnonzero((dealer.class_sizes > 0) & (dealer.class_sizes < nfold))[:1]:
        size = dealer.class_sizes[scarce]
        log.warning("class %d has only %d rows, so some of the %d folds hold out none of it", scarce, size, nfold)
    return _splits(dealer.folds_of, range(nfold), rows)


def _has_classes(data: Dataset, params: Params) -> bool:
    if params.objective not in ("cross_entropy", "cross_entropy_lambda", "custom"):
        return params.objective in ("binary", "multiclass", "multiclassova")
    # These objectives take classes and quantities alike, so the labels decide.
    classes = np.arange(max(params.num_class, 2))
    return all(np.isin(labels, classes).all() for labels in data._rows_in_store().values(data._column_reader("label")))


def _grouped_folds(groups: np.ndarray, rows: RowSelection, nfold: int, seed: int | None) -> list[Split]:
    try:
        for row in np.flatnonzero(groups != groups)[:1]:
            raise InputError(f"groups has a missing value at position {row:,}")
        _, first_rows, group_of_row, sizes = np.unique(groups, True, True, True)
    except TypeError:
        raise InputError("groups must be all numbers or all text, with none missing") from None
    if len(sizes) < nfold:
        raise ParameterError(f"nfold={nfold} is more than the {len(sizes):,} groups")
    # Groups are dealt in order of appearance, so that the folds do not depend on how the groups are named.
    order, folds = np.argsort(first_rows), np.empty(len(sizes), np.int16)
    folds[order] = deal_groups(sizes[order], nfold, seed)
    return _splits(partial(rows.spread, _reader(folds[group_of_row]), fill=OUTSIDE), range(nfold), rows)


def _numbered_folds(
    folds_of: ColumnReader, folds: np.ndarray, rows: RowSelection, subject: str, params: Params
) -> list[Split]:
    present = np.unique(folds).tolist()
    held_out = [fold for fold in present if fold != _NEVER_HELD_OUT]
    if len(present) < 2:
        raise InputError(f"{subject} puts all the rows in one fold")
    if "nfold" in params.given and params.nfold != len(held_out):
        raise ParameterError(f"nfold={params.nfold}, but {subject} has {len(held_out)} folds")
    return _splits(folds_of, held_out, rows)


def _splits(folds_of: ColumnReader, folds: Iterable[int], rows: RowSelection) -> list[Split]:
    def trains(fold: int, start: int, stop: int) -> np.ndarray:
        found = folds_of(start, stop)
        return (found != fold) & (found != OUTSIDE)

    def holds_out(fold: int, start: int, stop: int) -> np.ndarray:
        return folds_of(start, stop) == fold

    bounds = rows.start, rows.stop
    return [(RowRule(partial(trains, fold), *bounds), RowRule(partial(holds_out, fold), *bounds)) for fold in folds]


def _pairs(folds: Any) -> Iterator[tuple[Any, Any]]:
    expected = "folds must be (train, test) pairs of row numbers, or a splitter with a split method"
    if not isinstance(folds, Iterable) or isinstance(folds, str | bytes):
        raise MissingAttributeError(f"{expected}, not {folds!r}; nfold= sets how many there are")
    fold = -1
    for fold, pair in enumerate(folds):
        try:
            train, test = pair
        except (TypeError, ValueError):
            raise ParameterError(f"{expected}, but fold {fold} is not a pair") from None
        yield train, test
    if fold < 0:
        raise ParameterError("folds is empty; a generator can be used only once")


def _given_folds(
    pairs: Iterable[tuple[Any, Any]], counted: InputRows, among: RowSelection, within: RowSelection | None = None
) -> list[Split]:
    """Convert pairs of (train, test) row numbers to rows of the store. Rows outside `within`, if given, are dropped.

    The numbers count the input rows of `counted`. The i-th of those that was not skipped is the i-th row of `among`.
    """

    def select(indices: Any, subject: str) -> RowSelection:
        rows = among.take(stored_rows(counted, choose_indices(indices, subject)(counted.count), subject))
        if within is not None and not (rows := rows & within).count:
            raise InputError(f"{subject} has none of the rows that rows= selects")
        return rows

    return [
        (select(train, f"fold {fold}'s training set"), select(test, f"fold {fold}'s test set"))
        for fold, (train, test) in enumerate(pairs)
    ]


def _ranked_folds(ids: list[bytes], subject: str) -> np.ndarray:
    """Return the fold of each of the distinct `ids`. They are ranked (2 before 10), but -1 stays -1."""
    if len(ids) > _MOST_FOLDS:
        raise InputError(f"{subject} has over {_MOST_FOLDS:,} folds; group_file= and fold_group= take other ids")
    folds = np.empty(len(ids), np.int16)
    for fold, code in enumerate(sorted(range(len(ids)), key=lambda code: (len(ids[code]), ids[code]))):
        folds[code] = _NEVER_HELD_OUT if _is_minus_one(ids[code]) else fold
    return folds


def _is_minus_one(text: bytes) -> bool:
    try:
        return float(text) == -1
    except ValueError:
        return False


def _read_ids(path: Location) -> tuple[np.ndarray, list[bytes]]:
    """Read a file with an id a line. Return each line's index among the distinct ids, and those ids."""
    codes: dict[bytes, int] = {}
    found = bytearray()
    first_blank = None
    for first_line, lines in read_lines(path):
        for number, line in enumerate(lines, first_line):
            if not line:
                first_blank = first_blank or number
            elif first_blank:
                raise InputError(f"{path}, line {first_blank:,}: the id is missing")
        found += np.array([codes.setdefault(line, len(codes)) for line in lines if line], np.int32).data
    return np.frombuffer(found, np.int32), list(codes)


def _reader(values: np.ndarray) -> ColumnReader:
    return lambda start, stop: values[start:stop]
