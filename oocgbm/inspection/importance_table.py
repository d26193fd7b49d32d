"""The table of `oocgbm importance`: a line for each feature, with the most important first."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from oocgbm.model import Model
from oocgbm.prediction.output_files import spell_ids
from oocgbm_storage.names import RUN_LENGTH, Names


def importance_tables(model: Model, shap: np.ndarray | None) -> Iterator[pa.Table]:
    """Yield the table in parts. `shap` is each feature's mean |SHAP| for each class, and then decides the order."""
    figures = {"splits": model.feature_importance("split"), "gain": model.feature_importance("gain")}
    if shap is not None:
        figures["mean_abs_shap"] = shap.sum(axis=0)
        figures |= {f"mean_abs_shap_{index}": line for index, line in enumerate(shap) if len(shap) > 1}
    order = np.lexsort([-figures[name] for name in ("splits", "gain", "mean_abs_shap") if name in figures])
    names, variants = Names.of(model.feature_names), model.column_record.variants
    chromosomes = variants and pa.array(variants.loci.names, pa.string())
    for features in (order[start : start + RUN_LENGTH] for start in range(0, len(order), RUN_LENGTH)):
        columns = {"feature": pa.array(list(names.take(features)), pa.string())}
        if variants and chromosomes:
            loci, is_other = variants.loci.take(places := variants.places_of(features)), places < 0
            columns["chromosome"] = chromosomes.take(pa.array(loci.chromosomes, mask=is_other))
            columns["position"] = pa.array(loci.positions, mask=is_other)
        yield pa.table(columns | {name: values[features] for name, values in figures.items()})


def write_tables(tables: Iterable[pa.Table], name: str, path: Path) -> None:
    """Write the parts of a table to `path`: as Parquet or CSV if the output's `name` says so, and else with tabs."""
    first = next(parts := iter(tables))
    if name.lower().endswith(".parquet"):
        import pyarrow.parquet as pq

        with path.open("wb") as binary, pq.ParquetWriter(binary, first.schema) as writer:
            for table in itertools.chain([first], parts):
                writer.write_table(table)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        lines = csv.writer(file, delimiter="," if name.lower().endswith(".csv") else "\t", lineterminator="\n")
        lines.writerow(first.column_names)
        for table in itertools.chain([first], parts):
            lines.writerows(zip(*map(_cells, table.columns), strict=True))


def _cells(column: pa.ChunkedArray) -> list[object]:
    return [text.decode() for text in spell_ids(column)] if pa.types.is_string(column.type) else column.to_pylist()
