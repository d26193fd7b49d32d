"""Bins a table into a store, in two passes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oocgbm.ingest.budget import Budget
from oocgbm.ingest.columns import ColumnRoles, assign_roles, expect_header, match_roles
from oocgbm.ingest.inputs import open_source
from oocgbm.ingest.packing import write_rows
from oocgbm.ingest.sample import sample_size
from oocgbm.ingest.scan import Scanner
from oocgbm.ingest.source import Source
from oocgbm.ingest.survey import count_rows, most_edges, survey
from oocgbm.ingest.tables import as_vector
from oocgbm.params import Params
from oocgbm.watchdog import watching
from oocgbm_storage import Store, StoreWriter, check_destination


def build_store(source: Any, path: str | os.PathLike[str], params: Mapping[str, Any] | Params | None = None) -> None:
    """Bin a table of any size into a store at `path`, within `host_memory`.

    `source` is one of:

    - a CSV, TSV or Parquet file, a folder or glob of them, or a list of those;
    - a NumPy or CuPy matrix, a pandas frame or an Arrow table, alone or as `(X, y)` or `(X, y, weight)`;
    - a function that returns a fresh iterator of such batches. It is called twice, and must give the same rows
      both times. CuPy batches are binned on their GPU.
    """
    params = Params.parse(params)
    params.refuse(("rows", "valid_rows"), "build_store, which bins every row")
    with watching(params):
        bin_source(source, path, params)


def bin_source(
    source: Any,
    path: str | os.PathLike[str],
    params: Params,
    *,
    label: Any = None,
    weight: Any = None,
    feature_names: Sequence[str] | None = None,
    reference: Store | None = None,
) -> Store:
    """`label` and `weight` are arrays that replace the source's own. `reference` gives the features and edges."""
    check_destination(Path(path), params.overwrite)
    if reference is None and params.reference is not None:
        reference = Store.open(params.reference)
    table = open_source(source, params, header=expect_header(params))
    given = {"label": label, "weight": weight}
    arrays = {name: as_vector(values, name, table.rows) for name, values in given.items() if values is not None}

    if reference is None:
        roles = assign_roles(table, params, feature_names)
        sample_rows = sample_size(params.bin_construct_sample_cnt, len(roles.features), params.max_bin)
        sample_rows = min(sample_rows, table.rows or sample_rows)
        edges = len(roles.features) * most_edges(params.max_bin, sample_rows)
        budget = Budget.plan(
            table, params, edges=edges, sample_rows=sample_rows, has_categories=roles.categorical.any()
        )
        scanner = Scanner(table, roles, budget, arrays)
        first_pass, features = survey(scanner, params, budget, sample_rows)
    else:
        roles = match_roles(table, params, feature_names, reference)
        budget = Budget.plan(table, params, edges=len(reference.features.edges))
        scanner = Scanner(table, roles, budget, arrays)
        first_pass, features = count_rows(scanner), reference.features
        sample_rows = reference.binning.get("sample_rows", 0)

    with StoreWriter(
        Path(path),
        features,
        first_pass.rows,
        chunk_rows=params.chunk_rows,
        chunk_features=params.chunk_features,
        binning=_describe_binning(table, roles, params, reference) | {"sample_rows": min(sample_rows, first_pass.rows)},
        overwrite=params.overwrite,
        threads=budget.threads,
    ) as writer:
        write_rows(scanner, features, first_pass, writer, budget)
        return writer.commit()


def _describe_binning(source: Source, roles: ColumnRoles, params: Params, reference: Store | None) -> dict[str, Any]:
    binning = params.for_binning()
    if reference is not None:
        binning = {name: reference.binning.get(name, value) for name, value in binning.items()}
    binning |= {name: getattr(params, name) for name in ("label_column", "weight_column", "ignore_column")}
    binning["label_index"] = roles.label or 0
    if roles.label is not None and source.schema.names is not None:
        binning["label_name"] = source.schema.names[roles.label]
    return binning
