"""Writes a run's report as JSON."""

import json
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any


def write_report(report: Mapping[str, Any], output: AbstractContextManager[Path]) -> None:
    """`output` is from `atomic_output`. JSON has no NaN or infinity, so such a metric is null."""
    metrics = {
        name: {metric: [value if math.isfinite(value) else None for value in curve] for metric, curve in own.items()}
        for name, own in report["metrics"].items()
    }
    with output as temporary:
        temporary.write_text(json.dumps({**report, "metrics": metrics}, indent=1) + "\n", encoding="utf-8")
