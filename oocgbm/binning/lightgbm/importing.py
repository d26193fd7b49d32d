"""The steps from a binary Dataset of LightGBM to a store: read its bin edges, then copy its labels and its columns."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

import numpy as np

from oocgbm.binning.budget import check_edges
from oocgbm.binning.input_record import describe_origin
from oocgbm.binning.lightgbm.parameters import Choices
from oocgbm.binning.rows.row_columns import checked_row_column
from oocgbm.binning.rows.row_table import checked_chunks, fitted_arrays
from oocgbm.binning.rows.side_files import SideFiles
from oocgbm.binning.summary import log_import
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params import Params
from oocgbm.params.kinds import NO_LABEL
from oocgbm.readers.lightgbm.binary_file import BinaryFile
from oocgbm.readers.lightgbm.columns import BinBatch, Columns, Job
from oocgbm.readers.lightgbm.features import convert_mappers
from oocgbm.readers.table_memory import BYTES_PER_EDGE, LASTING_BYTES_PER_EDGE
from oocgbm.runtime.calls import CALLS_PER_SLOT, Advance, Call, ThreadRunner
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import host_budget, thread_count
from oocgbm_storage import FeatureTable, Store, StoreWriter
from oocgbm_storage.locations import Location

# Each feature has a mapper, a column, a name and its places in the feature table and the writer's plans.
_BYTES_PER_FEATURE = 400
_LEAST_WORKING_BYTES, _LEAST_WORKING_BYTES_PER_FEATURE = 8_000_000, 64
# More threads than this only wait for the writer, and larger batches are no faster.
_MOST_READING_THREADS = 4
_LEAST_THREADED_BATCH_BYTES, _MOST_BATCH_BYTES = 8 << 20, 64 << 20


class Importer:
    """Copies the binary Dataset at `source` into a new store, within `host_memory`. The constructor reads its header.

    `arrays` replace the file's row columns, as in `RowTable`. With a `reference`, the file must have that store's bins.
    """

    def __init__(
        self,
        source: Location,
        params: Params,
        arrays: Mapping[str, np.ndarray],
        feature_names: Sequence[str] | None,
        reference: Store | None,
    ) -> None:
        self._params, self._reference, self._memory = params, reference, host_budget(params)
        self._reference_bytes = 0 if reference is None else reference.features.nbytes
        self._file = file = BinaryFile(source, functools.partial(self._check_memory, edges=0))
        self._arrays = fitted_arrays(arrays, file.header.rows)
        self._choices = Choices(file, params, feature_names, reference)
        self._scores = SideFiles("init_score", [source], {str(source): file.header.rows})
        self._positions = SideFiles("position", [source], {str(source): file.header.rows})

    def write(self, path: Location) -> Store:
        file, params, header = self._file, self._params, self._file.header
        table, columns = self._read_features()
        held = len(table) * _BYTES_PER_FEATURE + len(table.edges) * LASTING_BYTES_PER_EDGE + self._reference_bytes
        # Sparse features keep every block open until the end, so the writer can use any amount of memory.
        working = self._memory - held
        # LightGBM does not say why it dropped a feature, so none of them may pass for a constant.
        record = ColumnRecord(unread=np.flatnonzero(table.num_bins == 1))
        with StoreWriter(
            path,
            table,
            header.rows,
            chunk_rows=params.chunk_rows,
            chunk_features=params.chunk_features,
            binning=self._choices.describe_binning(),
            column_record=(record if self._reference is None else ColumnRecord.of_store(self._reference)).to_json(),
            origin=describe_origin([file.path], has_reference=True),
            overwrite=params.overwrite,
            threads=thread_count(params),
            memory=working // 2,
        ) as writer:
            self._write_row_columns(writer)
            self._copy_bins(columns, table, writer, working // 2)
            file.check_unchanged()
            del columns
            store = writer.commit()
        log_import(file.path, store, table, self._scores if "init_score" not in self._arrays else None)
        return store

    def _least_without_edges(self, features: int) -> int:
        working = max(_LEAST_WORKING_BYTES, features * _LEAST_WORKING_BYTES_PER_FEATURE)
        return features * _BYTES_PER_FEATURE + self._reference_bytes + working

    def _check_memory(self, features: int, edges: int) -> None:
        check_edges(edges, self._memory, self._least_without_edges(features), features, can_lower_max_bin=False)

    def _read_features(self) -> tuple[FeatureTable, Columns]:
        file, choices, features = self._file, self._choices, len(self._file.header.names)
        groups = file.read_groups((self._memory - self._least_without_edges(features)) // BYTES_PER_EDGE)
        self._check_memory(features, groups.edges)
        with file.explaining():
            table, ranges = convert_mappers(file.header, groups, choices.is_wanted)
        choices.check_bins(table)
        names = choices.names if self._reference is None else self._reference.features.names
        table = dataclasses.replace(table, names=names)
        return table, Columns(file.header, groups.columns, ranges, table, file.read_ranges)

    def _write_row_columns(self, writer: StoreWriter) -> None:
        file, params, arrays = self._file, self._params, self._arrays
        columns: dict[str, Iterator[np.ndarray]] = {}
        if params.label_column != NO_LABEL:
            columns["label"] = self._checked_values("label")
        if file.has_weights and params.weight_column != NO_LABEL:
            columns["weight"] = self._checked_values("weight")
        if self._scores.found and params.init_score_column != NO_LABEL:
            columns["init_score"] = self._scores.row_values()
        if self._positions.found:
            columns["position"] = self._positions.row_values()
        columns |= {name: checked_chunks(name, arrays[name], can_skip=False) for name in arrays if name != "group"}
        with task("Writing labels", file.header.rows * len(columns), "rows") as bar:
            for name, chunks in columns.items():
                row = 0
                for values in chunks:
                    writer.write_column(name, row, values)
                    row += len(values)
                    bar.advance(len(values))
        if "group" in arrays or file.has_queries:
            sizes = arrays["group"] if "group" in arrays else file.query_sizes()
            writer.write_column("query_sizes", 0, sizes[sizes > 0])

    def _checked_values(self, name: str) -> Iterator[np.ndarray]:
        start = 0
        for values in self._file.row_values(name):
            yield checked_row_column(name, values, functools.partial(self._place, start), can_skip=False)
            start += len(values)

    def _place(self, start: int, row: int) -> str:
        return f"{self._file.path}, row {start + row} (counting from 0)"

    def _copy_bins(self, columns: Columns, table: FeatureTable, writer: StoreWriter, memory: int) -> None:
        """Has threads read and convert batches in `memory` bytes, while this one gives them to the writer."""
        fitting = memory // _LEAST_THREADED_BATCH_BYTES // (CALLS_PER_SLOT + 1)
        threads = max(min(thread_count(self._params), fitting, _MOST_READING_THREADS), 1)
        batch_bytes = min(memory // (1 + (threads * CALLS_PER_SLOT if threads > 1 else 0)), _MOST_BATCH_BYTES)
        size, jobs = columns.jobs(batch_bytes, writer.bins.files.block_rows)
        calls = (Call(self._read_batch, (job,), job.size) for job in jobs)
        with (
            task("Copying bins", size, "bytes") as bar,
            closing(ThreadRunner(threads).run(columns, calls, bar)) as read,
        ):
            for batch in read:
                batch.write_to(writer.bins, table.most_frequent_bin)
                del batch  # The next one needs its memory.

    def _read_batch(self, columns: Columns, advance: Advance, job: Job) -> BinBatch:
        with self._file.explaining():
            return columns.read(job)
