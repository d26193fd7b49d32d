"""The steps from a source to a store: give the columns their roles, run the first pass, make the bins, write them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from oocgbm.binning.appending.grown_features import BinGrowth
from oocgbm.binning.budget import Budget, PlanBudget
from oocgbm.binning.edges.bin_rule import takes_zero_for_missing, with_missing_zeros, with_strays_in_range
from oocgbm.binning.edges.commonest_bins import moved_bins
from oocgbm.binning.edges.forced_bins import ForcedBounds, count_bounds, read_forced_bounds, record_forced_bins
from oocgbm.binning.edges.model_edges import ModelNeeds
from oocgbm.binning.edges.row_picker import RowPicker
from oocgbm.binning.edges.sample import Sample
from oocgbm.binning.feature_bins import (
    check_late_text,
    find_caseless,
    find_max_bins,
    make_features,
    measure_known_bins,
    measure_variants,
)
from oocgbm.binning.input_record import describe_origin
from oocgbm.binning.passes.feature_values import FeatureValues, Wanted
from oocgbm.binning.passes.piece_passes import PiecePasses, StartOver, is_worth_cutting
from oocgbm.binning.passes.reading import PassSettings
from oocgbm.binning.passes.whole_passes import WholePasses
from oocgbm.binning.resuming import InputFiles, describe_dependencies, unfinished_store
from oocgbm.binning.rows.row_columns import RowColumns
from oocgbm.binning.rows.row_table import RowTable
from oocgbm.binning.summary import log_summary
from oocgbm.binning.workers import Workers
from oocgbm.columns import frame_codes
from oocgbm.columns.default_label import check_default_label, check_replaced_label
from oocgbm.columns.inherited_columns import InheritedColumns
from oocgbm.columns.names import number_of
from oocgbm.columns.reference_roles import match_roles
from oocgbm.columns.roles import ColumnRoles, assign_roles, recorded_columns
from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.model.text_reader import read_model
from oocgbm.params import Params
from oocgbm.params.recorded import COLUMN_NAMES, lists_record, recorded_binning, recorded_lists, to_record
from oocgbm.readers.precedent import shared_missing_values
from oocgbm.readers.source import Source, TextInEmptyColumns, has_own_names
from oocgbm.readers.table_memory import STRETCH_ROWS, SampleSize, most_edges
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import scratch_folder
from oocgbm_storage import FeatureTable, Store, StoreWriter
from oocgbm_storage.locations import Location
from oocgbm_storage.sparsity import choose_sparse
from oocgbm_storage.transaction import Transaction
from oocgbm_storage.writer import inherited_features

# The name of the journal's record of what the first pass found out, apart from the feature table.
_FINDINGS = "findings"
# Input up to this size is cut into pieces before the budget is checked. That takes a moment and counts the rows, and a
# table of few rows needs less memory for its edges.
_QUICKLY_CUT_BYTES = 4 << 30
# With a reference's bins, a sample only has to tell which features are sparse.
_SAMPLE_WITH_A_REFERENCE = SampleSize(wanted=2048, values=1 << 23, least=STRETCH_ROWS)
_GENOTYPE_EDGES = 3

_Passes = WholePasses | PiecePasses


class Binning:
    """Bins one source into one new store. The constructor gives each column its role, and `write` does the rest.

    `arrays` replace the source's row columns, as in `RowTable`. With `is_dataset`, a pandas frame's `category` columns
    are binned by their codes, as in LightGBM.
    """

    def __init__(
        self,
        source: Source,
        params: Params,
        arrays: Mapping[str, Any],
        feature_names: Sequence[str] | None,
        reference: Store | None,
        is_dataset: bool,
    ) -> None:
        self._source, self._params, self._arrays = source, params, arrays
        self._given_params, self._reference, self._feature_names = params, reference, feature_names
        self._model: ModelNeeds | None = None
        self._forced: ForcedBounds = {}
        self._growth = BinGrowth(reference, params) if reference is not None and params.append == "rows" else None
        if reference is not None and self._growth is not None:
            self._inherited = InheritedColumns.of_reference(reference, params)
            self._source, self._roles = self._growth.match_roles(source, self._inherited.record)
            self._max_bins = self._growth.max_bins
            self._size_sample(self._roles)
        elif reference is not None:
            roles = match_roles(source, params, feature_names, reference)
            self._inherited = inherited = InheritedColumns.of_reference(reference, params)
            lists = recorded_lists(reference)
            if not params.append:
                inherited.check_vocabularies(source, dataclasses.replace(roles, lists=lists), params)
            self._source, self._roles = frame_codes.as_codes(source, roles, lists, inherited.record.caseless)
            self._wanted = Wanted(_SAMPLE_WITH_A_REFERENCE, counts_categories=False)
            self._sample_rows = reference.binning.get("sample_rows", 0)
        else:
            self._choose_features(feature_names, is_dataset)
        self._params = params.updated({"missing_values": shared_missing_values(self._inherited.record)})
        expectations = self._inherited.expectations(self._source, self._roles)
        self._roles = dataclasses.replace(self._roles, expectations=expectations)
        self._caseless: list[int] = []  # the text features whose values never differ only in letter case
        self._categorical_at_first = self._roles.categorical
        self._distinct: dict[int, int] = {}  # the number of values of each categorical feature

    def _choose_features(self, feature_names: Sequence[str] | None, is_dataset: bool) -> None:
        """Chooses the features when there is no reference: from the parameters, a frame's dtypes and `input_model`."""
        source, params, origin = self._source, self._params, self._source.schema.origin
        path = None if params.input_model is None else locate(params.input_model, params)
        model = None if path is None else read_model(path)
        needed = model.feature_names if model is not None and has_own_names(model.feature_names) else ()
        roles = assign_roles(source, params, feature_names, needed)
        if len(roles.features) == 0:
            raise InputError(f"{origin} has no column that is left to be a feature")
        if source.is_files and not params.label_column and "label" not in self._arrays:
            check_default_label(source, roles, params)
        elif source.is_files and not params.label_column:
            check_replaced_label(source, self._arrays["label"], params)
        self._max_bins = find_max_bins(params, roles, origin)
        self._forced = read_forced_bounds(params, roles.names, origin)
        self._size_sample(roles)
        if is_dataset and feature_names is None:
            roles = frame_codes.with_frame_labels(source, roles)
        self._inherited = InheritedColumns.of_nothing(params)
        lists = frame_codes.lists_of_frame(source, roles, params.missing_values) if is_dataset else {}
        if model is not None:
            self._inherited = InheritedColumns.of_model(model, origin, roles, params)
            lists = frame_codes.continued_lists(source, roles, lists, model)
            self._inherited.check_vocabularies(source, dataclasses.replace(roles, lists=lists), params)
        self._source, roles = frame_codes.as_codes(source, roles, lists, self._inherited.record.caseless)
        self._roles = roles = frame_codes.categorical_if_declared(roles)
        if model is not None and path is not None:
            self._model = ModelNeeds(model, path, origin, roles, takes_zero_for_missing(params))
            self._roles = self._model.adapt_roles(roles)

    def _size_sample(self, roles: ColumnRoles) -> None:
        """Sets the rule for the sample's size. `_sample_rows` is the least that it can give, until the first pass."""
        read = self._max_bins[roles.features]
        size = SampleSize.for_edges(self._params.bin_construct_sample_cnt, int(read.max(initial=1)))
        self._wanted, self._sample_rows = Wanted(size, counts_categories=True), size.rows_without_zeros(len(read))

    def write(self, path: Location, workers: Workers) -> Store:
        """Bins the source into a new store at `path`, in pieces if it is large or the workers are a cluster."""
        source = self._source
        inputs = InputFiles(source.paths) if source.paths else None
        size = inputs.size if inputs else None
        in_pieces = source.pieces is not None and (workers.is_cluster or is_worth_cutting(source, size))
        if workers.is_cluster and not in_pieces:
            log.info("Only this process can read %s, so it is binned here and not by workers", source.schema.origin)
        if not in_pieces or size is None or size > _QUICKLY_CUT_BYTES:
            self._plan(source.rows)(workers.memory)  # refuses a budget that is too small

        # This reaches the cluster, so that one that is unreachable fails before there is a folder to leave behind.
        slots = workers.slots if in_pieces else 1
        dependencies = None
        if in_pieces and inputs:
            arguments = [sorted(self._arrays), list(self._feature_names or ())]
            dependencies = describe_dependencies(inputs, self._given_params, self._reference, arguments)
        with unfinished_store(path, self._params.overwrite, dependencies) as transaction:
            if in_pieces:
                passes: _Passes = PiecePasses(source, size and size // slots, transaction.journal, workers)
            else:
                passes = WholePasses(source, transaction.journal)
            return self._run(passes, transaction, workers.memory)

    def _plan(self, rows: int | None, features: FeatureTable | None = None) -> PlanBudget:
        """Returns a function from memory size to `Budget`. Known `rows` and `features` bound the sample and edges."""
        plan = functools.partial(Budget.plan, self._source, self._params)
        if self._reference is not None and self._growth is None:
            features = self._reference.features
        if features is not None:
            return functools.partial(plan, edges=len(features.edges))
        sample_rows = min(self._sample_rows, rows or self._source.most_rows or self._sample_rows)
        max_bins = self._max_bins[self._roles.features]
        # Genotypes have three values, but a store that they are appended to may have been made from dosages.
        had = 0 if self._reference is None else self._reference.features.num_bins[self._roles.features]
        max_bins = np.where(self._is_packed, np.minimum(max_bins, np.maximum(had, _GENOTYPE_EDGES)), max_bins)
        edges = most_edges(max_bins, self._params, sample_rows) + count_bounds(self._forced)
        has_categories = self._roles.categorical.any()
        return functools.partial(plan, edges=edges, sample_rows=sample_rows, has_categories=has_categories)

    def _run(self, passes: _Passes, transaction: Transaction, memory: int) -> Store:
        source, params, reference = self._source, self._params, self._reference
        features = self._recover_findings(transaction)
        while True:
            try:
                rows, features = self._first_pass(passes, features, memory)
                break
            except StartOver:
                continue
            except TextInEmptyColumns as found:
                self._read_as_text(found.args[0])
                self._save_findings(transaction)
        self._save_findings(transaction)

        plan = self._plan(rows.rows, features)
        settings = self._settings(plan(memory))
        binning = describe_binning(source, self._roles, params, reference, rows.label_classes)
        with StoreWriter(
            transaction,
            features,
            rows.rows,
            chunk_rows=params.chunk_rows,
            chunk_features=params.chunk_features,
            binning=binning | {"sample_rows": min(self._sample_rows, rows.rows)},
            column_record=self._inherited.record_of(source, self._roles, features, self._caseless).to_json(),
            origin=describe_origin(source.paths, has_reference=reference is not None),
            threads=settings.budget.threads,
            memory=settings.budget.writing,
        ) as writer:
            rows.write(writer, params.repeated_query_ids)
            passes.second_pass(settings, plan, features, writer)
            store = writer.commit()
        log_summary(source, self._roles, rows, store, self._distinct if reference is None else None)
        return store

    def _first_pass(self, passes: _Passes, features: FeatureTable | None, memory: int) -> tuple[RowTable, FeatureTable]:
        """Runs the first pass. Returns the row columns and the feature table, which is new if `features` is None."""
        source, params, roles = self._source, self._params, self._roles
        plan = self._plan(passes.rows, features)
        settings = self._settings(plan(memory))
        if features is not None:
            seen, logs = passes.first_pass(settings, plan, None)
            return RowTable(logs, source, self._arrays, self._reference), features
        picker = RowPicker(
            min(self._wanted.size.wanted, passes.rows or self._wanted.size.wanted), params.data_random_seed
        )
        with closing(Sample(picker, settings.budget.sample, scratch_folder(params))) as sample:
            values = FeatureValues(settings, sample, self._wanted)
            seen, logs = passes.first_pass(settings, plan, values)
            rows = RowTable(logs, source, self._arrays, self._reference)
            if self._reference is not None and self._growth is None:
                features = with_strays_in_range(self._reference.features, roles.features, seen.summary)
                return rows, choose_sparse(
                    features, *measure_known_bins(values, seen, roles, features, settings.budget)
                )
            self._sample_rows = picker.size
            check_late_text(values, roles, roles.categorical & ~self._categorical_at_first, source.schema.origin)
            if self._growth is not None:
                return rows, self._growth.grow(values, seen, roles, settings.budget)
            max_bins = self._max_bins[roles.features]
            features, (commonest, density) = make_features(
                values, seen, roles, max_bins, self._forced, params, settings.budget
            )
            if source.other_alleles is not None and source.loci is not None:
                variants = measure_variants(values, source.other_alleles, source.loci, roles, settings.budget)
                record = dataclasses.replace(self._inherited.record, variants=variants)
                self._inherited = dataclasses.replace(self._inherited, record=record)
        self._distinct = {
            int(roles.features[index]): len(values.counts.of(index)[0])
            for index in np.flatnonzero(roles.categorical).tolist()
        }
        self._caseless = find_caseless(values, roles)
        if self._model is not None:
            unadapted, features = features, self._model.adapt_table(features, self._max_bins, self._forced)
            commonest = moved_bins(commonest, unadapted, features)
        return rows, choose_sparse(with_missing_zeros(features, params), commonest, density)

    def _settings(self, budget: Budget) -> PassSettings:
        row_columns = RowColumns(self._source, self._roles, self._params, self._arrays)
        rest = self._source.may_change, budget, self._is_packed, self._source.has_annotated_entries
        return PassSettings(self._roles, row_columns, self._params.bad_rows, *rest)

    @property
    def _is_packed(self) -> np.ndarray:
        """Whether each feature that is read comes as packed genotypes."""
        roles = self._roles
        return (roles.columns < self._source.packed_columns) & ~roles.categorical & ~roles.is_text

    def _read_as_text(self, columns: Sequence[int]) -> None:
        """Makes `columns` categorical, as text followed their empty first rows. Fails if they must be numbers."""
        schema, roles = self._source.schema, self._roles.with_text(columns)
        may_be_text = self._reference is None or self._roles.may_be_text.issuperset(columns)
        if not may_be_text or roles.as_text == self._roles.as_text:
            is_feature = columns[0] in roles.columns
            reason = "the store that it goes with has numbers there" if is_feature else "its role needs numbers"
            raise InputError(f"{schema.origin}: {schema.describe(columns[0])} holds text, but {reason}")
        log.info("Reading again, since %s turns out to hold text", schema.describe(columns[0]))
        self._roles = roles

    def _save_findings(self, transaction: Transaction) -> None:
        if transaction.is_resumable:
            record = {"text": sorted(self._roles.as_text), "distinct": list(self._distinct.items())}
            transaction.journal.save(_FINDINGS, record | {"caseless": self._caseless, "sample_rows": self._sample_rows})

    def _recover_findings(self, transaction: Transaction) -> FeatureTable | None:
        """Restores what an interrupted run learnt about the columns, and returns its feature table if it made one."""
        if (record := transaction.journal.recover(_FINDINGS) if transaction.is_resumed else None) is None:
            return None
        self._roles, self._distinct = self._roles.with_text(record["text"]), dict(record["distinct"])
        self._caseless = list(record.get("caseless", ()))
        if (features := inherited_features(transaction)) is not None:
            self._sample_rows = record["sample_rows"]
        return features


def describe_binning(
    source: Source, roles: ColumnRoles, params: Params, reference: Store | None, label_classes: Sequence[str] | None
) -> dict[str, Any]:
    """Returns `Store.binning`: the parameters and column roles, for reading later data alike. See docs/formats.md."""
    binning = to_record(params.for_binning() if reference is None else recorded_binning(reference))
    binning |= record_forced_bins(params, reference)
    binning |= {name: text for name, text in recorded_columns(params).items() if name != "id_column"}
    binning |= {"label_index": roles.label or 0, "bad_rows": params.bad_rows, "missing_label": params.missing_label}
    if reference is not None:
        found = {"label_column": roles.label, "weight_column": roles.weight, "group_column": roles.group}
        for name in (name for name, column in found.items() if column is not None):
            binning[name] = binning[name] or reference.binning.get(name, "")
    if source.text_options:
        binning["text"] = dict(source.text_options)
    names = source.schema.names
    if roles.label is not None and names is not None:
        binning["label_name"] = names[roles.label]
    if label_classes is not None:
        binning["label_classes"] = list(label_classes)
    if roles.id_name is not None:
        binning["id_column"] = roles.id_name
    if kept := {name: number_of(column, roles.label) for name, column in roles.kept.items() if column != roles.label}:
        binning["kept_numbers"] = kept
    if role_features := (_role_features(roles) if reference is None else reference.binning.get("role_features")):
        binning["role_features"] = role_features
    if roles.column_names:
        binning[COLUMN_NAMES] = list(roles.column_names)
    return binning | lists_record(roles.lists)


def _role_features(roles: ColumnRoles) -> dict[str, list[int]]:
    """Maps `weight_column`, `group_column` and `init_score_column` to the feature numbers that their columns occupy."""
    outside = {roles.label, *roles.kept.values(), *roles.row_numbers}

    def features_of(*columns: int | None) -> list[int]:
        if outside.intersection(columns):
            return []
        return [c - sum(o is not None and o < c for o in outside) for c in columns if c is not None]

    places = {
        "weight_column": features_of(roles.weight),
        "group_column": features_of(roles.group),
        "init_score_column": features_of(*roles.init_scores),
    }
    return {parameter: features for parameter, features in places.items() if features}
