"""`oocgbm info`."""

import json
from typing import Any

import numpy as np

from oocgbm.cli.arguments import Arguments
from oocgbm.progress import printable
from oocgbm.resources import format_bytes
from oocgbm_storage import MISSING_NAN, Store

_NAMES_SHOWN = 5


def run(arguments: Arguments) -> None:
    store = Store.open(arguments.inputs[0])
    print(json.dumps(_facts(store), indent=2) if "json" in arguments.switches else _summary(store))


def _facts(store: Store) -> dict[str, Any]:
    features = store.features
    widths, counts = np.unique(features.bits, return_counts=True)
    return {
        "rows": int(store.rows),
        "features": len(features),
        "bytes": int(store.nbytes),
        "format_version": store.format_version,
        "features_by_bits": dict(zip(map(str, widths), counts.tolist(), strict=True)),
        "features_with_missing": int(np.count_nonzero(features.missing == MISSING_NAN)),
        "constant_features": int(np.count_nonzero(features.num_bins == 1)),
        "row_blocks": len(store.block_starts) - 1,
        "columns": list(store.columns),
        "binning": dict(store.binning),
        "fingerprint": store.fingerprint,
        "generation": store.generation,
    }


def _summary(store: Store) -> str:
    facts = _facts(store)
    names = [*store.features.names[:_NAMES_SHOWN], *(["..."] if facts["features"] > _NAMES_SHOWN else [])]
    lines = {
        "Store": str(store.path),
        "Rows": f"{facts['rows']:,}",
        "Features": f"{facts['features']:,} ({', '.join(names)})",
        "  by size": ", ".join(f"{count:,} of {bits} bits" for bits, count in facts["features_by_bits"].items()),
        "  with missing values": f"{facts['features_with_missing']:,}",
        "  constant": f"{facts['constant_features']:,}",
        "Bins": format_bytes(facts["bytes"]),
        "Row blocks": f"{facts['row_blocks']:,}",
        "Other columns": ", ".join(facts["columns"]) or "none",
        "Binned with": " ".join(f"{name}={value}" for name, value in facts["binning"].items() if value != ""),
        "Format version": str(facts["format_version"]),
        "Fingerprint": f"{facts['fingerprint']}, generation {facts['generation']}",
    }
    return "\n".join(f"{heading:<23}{printable(' '.join(text.splitlines()))}" for heading, text in lines.items())
