"""Writes a run's report as JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any

from oocgbm.files.origins import Origins
from oocgbm.files.output import atomic_output
from oocgbm_storage.locations import Location


def write_report(report: Mapping[str, Any], path: Location, origins: Origins) -> None:
    """JSON has no NaN or infinity, so such a metric is null."""
    metrics = {
        name: {metric: [value if math.isfinite(value) else None for value in curve] for metric, curve in own.items()}
        for name, own in report["metrics"].items()
    }
    with atomic_output(path, origins) as temporary:
        temporary.write_text(json.dumps({**report, "metrics": metrics}, indent=1) + "\n", encoding="utf-8")
