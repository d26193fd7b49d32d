"""`oocgbm info`: describes a store or a model file, as text or as JSON."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oocgbm.cli.arguments import Arguments
from oocgbm.cli.tables import format_table
from oocgbm.files.locations import locate
from oocgbm.model.pandas_categories import known_lists
from oocgbm.model.text_reader import read_model
from oocgbm.params import PARAMETERS
from oocgbm.params.recorded import recorded_binning, show_setting
from oocgbm.runtime.resources import format_bytes
from oocgbm.runtime.user_text import NAME_LENGTH, as_label, number_classes
from oocgbm_storage import MISSING_NONE, MISSING_ZERO, FeatureTable, Store
from oocgbm_storage.locations import Location
from oocgbm_storage.parts import ArrayEntry, SparseEntry
from oocgbm_storage.sparse_layout import ENTRY_BYTES

_MOST_ROWS_SHOWN, _FIRST_SHOWN, _LAST_SHOWN = 60, 30, 10
_NAMES_SHOWN, _CATEGORIES_SHOWN = 10, 3
_CATEGORY_WIDTH = 20


def run(arguments: Arguments) -> None:
    path = locate(arguments.inputs[0], arguments.params)
    as_json, show_all = "json" in arguments.switches, "all" in arguments.switches
    if _is_model(path):
        facts = _model_facts(path)
        print(
            json.dumps(facts, indent=2, default=list)
            if as_json
            else _model_summary(arguments.inputs[0], facts, show_all)
        )
        return
    store = Store.open(path)
    if as_json:
        entries = [_feature_facts(store.features, feature) for feature in _shown(len(store.features), show_all)]
        for entry in entries:
            if "categories" in entry and not show_all:
                entry["categories"] = entry["categories"][:_CATEGORIES_SHOWN]
        print(json.dumps(_store_facts(store) | {"feature_table": entries}, indent=2))
    else:
        print(f"{_store_summary(store)}\n\n{_feature_table(store.features, show_all)}")


def _store_facts(store: Store) -> dict[str, Any]:
    features = store.features
    arrays = [array for segment in store.manifest.row_segments for array in segment.bin_arrays()]
    sparse_bytes = sum(array.nbytes for array in arrays if isinstance(array, SparseEntry))
    widths, counts = np.unique(features.bits, return_counts=True)
    return {
        "rows": int(store.rows),
        "features": len(features),
        "bytes": int(store.nbytes),
        "format_version": store.format_version,
        "format_1_bytes": sum(array.nbytes for array in arrays if isinstance(array, ArrayEntry)),
        "dense_features": len(features) - len(features.sparse_features),
        "sparse_features": len(features.sparse_features),
        "entries": sparse_bytes // ENTRY_BYTES,
        "sparse_bytes": sparse_bytes,
        "features_by_bits": dict(zip(map(str, widths), counts.tolist(), strict=True)),
        "categorical_features": int(np.count_nonzero(features.categorical)),
        "features_with_missing": int(np.count_nonzero(features.missing != MISSING_NONE)),
        "constant_features": int(np.count_nonzero(features.num_bins == 1)),
        "row_blocks": len(store.block_starts) - 1,
        "row_segments": store.row_segments,
        "feature_segments": len(features.segment_starts) - 1,
        "columns": list(store.columns),
        "kept_columns": list(store.kept_names),
        "queries": store.queries,
        "binning": dict(store.binning),
        "fingerprint": store.fingerprint,
        "generation": store.generation,
    }


def _store_summary(store: Store) -> str:
    facts, binning = _store_facts(store), store.binning
    label = binning.get("label_name", "yes") if "label" in store.columns else "none"
    kept = [name + " (the id)" * (name == binning.get("id_column")) for name in store.kept_names]
    settings = recorded_binning(store) | {name: value for name, value in binning.items() if name in PARAMETERS}
    shown = [
        show_setting(name, value) for name, value in settings.items() if value not in ("", ()) and name != "id_column"
    ]
    entries = f" ({facts['entries']:,} entries in {format_bytes(facts['sparse_bytes'])})"
    summary = {
        "Store": str(store.path),
        "Rows": f"{facts['rows']:,}" + (f" in {facts['queries']:,} queries" if facts["queries"] else ""),
        "Features": f"{facts['features']:,}",
        "  by size": ", ".join(f"{count:,} of {bits} bits" for bits, count in facts["features_by_bits"].items()),
        "  dense": f"{facts['dense_features']:,}",
        "  sparse": f"{facts['sparse_features']:,}" + entries * bool(facts["sparse_features"]),
        "  categorical": f"{facts['categorical_features']:,}",
        "  with missing values": f"{facts['features_with_missing']:,}",
        "  constant or left out": f"{facts['constant_features']:,}",
        "Label": label + _classes(binning.get("label_classes", [])),
        "Other columns": _first_few([name for name in store.columns if name != "label"]) or "none",
        "Kept columns": _first_few(kept) or "none",
        "Bins": format_bytes(facts["bytes"]),
        "Blocks": f"{facts['row_blocks']:,}",
        "Segments": f"{facts['row_segments']:,} of rows by {facts['feature_segments']:,} of features",
        "Binned with": " ".join(as_label(setting, 3 * NAME_LENGTH) for setting in shown),
        "Format version": _format_version(facts),
        "Fingerprint": f"{facts['fingerprint']}, generation {facts['generation']}",
    }
    return _headed(summary)


def _format_version(facts: dict[str, Any]) -> str:
    version, old_bytes = facts["format_version"], facts["format_1_bytes"]
    if not old_bytes:
        return str(version)
    share = f", with {format_bytes(old_bytes)} of bins in format 1" * (old_bytes < facts["bytes"])
    return f"{version}{share}; `oocgbm rewrite` converts it, so that features can be read singly"


def _feature_facts(features: FeatureTable, feature: int) -> dict[str, Any]:
    bins, is_categorical = int(features.num_bins[feature]), features.categorical[feature]
    facts = {
        "index": feature,
        "name": features.names[feature],
        "kind": "unused" if bins == 1 else "categorical" if is_categorical else "numerical",
        "bins": bins,
        "sparse": bool(features.is_sparse[feature]),
        "missing": bool(features.missing[feature] != MISSING_NONE),
    }
    if features.missing[feature] == MISSING_ZERO:
        facts["zero_as_missing"] = True
    if is_categorical:
        return facts | {"categories": features.categories[feature]}
    low, high = float(features.minimum[feature]), float(features.maximum[feature])
    # JSON has no infinity.
    spelt = [bound if math.isfinite(bound) else str(bound) for bound in (low, high)]
    return facts | {"range": spelt if low <= high else None}


def _feature_table(features: FeatureTable, show_all: bool) -> str:
    rows = [["#", "Name", "Kind", "Bins", "Missing", "Range, or commonest categories"]]
    for facts in (_feature_facts(features, feature) for feature in _shown(len(features), show_all)):
        if "categories" in facts:
            values = _first_few(facts["categories"], _CATEGORIES_SHOWN, _CATEGORY_WIDTH)
        else:
            values = " to ".join(dict.fromkeys(f"{float(bound):g}" for bound in facts["range"] or ()))
        name = as_label(facts["name"], len(facts["name"]) if show_all else NAME_LENGTH)
        missing = "zero" if "zero_as_missing" in facts else "yes" if facts["missing"] else "no"
        kind = facts["kind"] + ", sparse" * (facts["sparse"] and facts["kind"] != "unused")
        rows.append([str(facts["index"]), name, kind, f"{facts['bins']:,}", missing, values])
    return _with_gap(rows, len(features))


def _is_model(path: Location) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(100).removeprefix(b"\xef\xbb\xbf").strip() == b"tree"


def _model_facts(path: Location) -> dict[str, Any]:
    model = read_model(path)
    return {
        "objective": model.objective or "custom",
        "rounds": model.rounds,
        "trees": len(model.trees),
        "feature_names": model.feature_names,
        "label_classes": list(model.label_classes),
        "category_codes": {
            model.feature_names[feature]: {name: code for code, name in enumerate(names)}
            for feature, names in known_lists(model).items()
        },
    }


def _model_summary(path: str, facts: dict[str, Any], show_all: bool) -> str:
    summary = {
        "Model": path,
        "Objective": facts["objective"] + _classes(facts["label_classes"]),
        "Trees": f"{facts['trees']:,} in {facts['rounds']:,} rounds",
        "Features": f"{len(facts['feature_names']):,} ({_first_few(facts['feature_names'])})",
    }
    coded = list(facts["category_codes"].items())
    rows = [["Feature", "Categories", "Categories with the codes 0, 1, 2 (--json has all)"]]
    for name, codes in (coded[index] for index in _shown(len(coded), show_all)):
        rows.append([as_label(name), f"{len(codes):,}", _first_few(list(codes), _CATEGORIES_SHOWN, _CATEGORY_WIDTH)])
    return _headed(summary) + f"\n\n{_with_gap(rows, len(coded))}" * bool(coded)


def _shown(count: int, show_all: bool) -> Iterable[int]:
    """Return which of `count` table rows to print: all if `show_all` or up to 60, or else the first 30 and last 10."""
    if show_all or count <= _MOST_ROWS_SHOWN:
        return range(count)
    return [*range(_FIRST_SHOWN), *range(count - _LAST_SHOWN, count)]


def _with_gap(rows: list[list[str]], count: int) -> str:
    """Format a table, given its header and the `rows` shown. If the full `count` is larger, insert "... N more"."""
    lines = format_table(rows).split("\n")
    if hidden := count - len(rows) + 1:
        lines.insert(1 + _FIRST_SHOWN, f"... {hidden:,} more; --all shows them")
    return "\n".join(lines)


def _first_few(values: Sequence[Any], most: int = _NAMES_SHOWN, width: int = NAME_LENGTH) -> str:
    """Join the first `most` values, each cut to `width` characters, with commas, and add "and N more" for the rest."""
    more = [f"and {len(values) - most:,} more"] * (len(values) > most)
    return ", ".join([as_label(value, width) for value in values[:most]] + more)


def _classes(classes: list[str]) -> str:
    return f" ({number_classes(list(map(as_label, classes)))})" if classes else ""


def _headed(lines: dict[str, str]) -> str:
    return "\n".join(f"{heading:<24}{as_label(text, len(text))}" for heading, text in lines.items())
