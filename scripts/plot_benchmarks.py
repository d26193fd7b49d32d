"""Draws the plot of docs/performance.md. It needs matplotlib.

python scripts/benchmark.py gpu --json results.jsonl
python scripts/plot_benchmarks.py results.jsonl docs/performance.svg
"""

import json
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

_SERIES = {
    "XGBoost": ("XGBoost", "#8a8f98"),
    "oocgbm": ("oocgbm, plain", "#1f5fa8"),
    r"look-ahead, trees 6 to \d+, oocgbm": ("oocgbm, look-ahead (the same trees)", "#2a9d8f"),
    "working set, oocgbm": ("oocgbm, working set", "#e9a23b"),
}
_WORKLOADS = ("tall", "mid", "wide", "tall-20GB", "wide-20GB")


def main(results: Path, picture: Path) -> None:
    records = [json.loads(line) for line in results.read_text(encoding="utf-8").splitlines()]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "oocgbm"})
    figure, panels = plt.subplots(1, 2, figsize=(10, 4.6), sharex=True, sharey=True, layout="constrained")
    legend = {}
    for panel, shape in zip(panels, ("depth 6", "63 leaves"), strict=True):
        place, ticks = 0.0, []
        for workload in _WORKLOADS:
            first = place
            for pattern, (label, colour) in _SERIES.items():
                for record in records:
                    if re.fullmatch(f"{workload}, {shape}, {pattern}", record["title"]):
                        legend[label] = panel.barh(place, record["seconds"], 0.9, color=colour)
                        panel.bar_label(legend[label], [f"{record['seconds']:.3g}"], padding=3, fontsize=8)
                        place += 1
            ticks.append((first + place - 1) / 2)
            place += 0.7
        panel.set(xscale="log", xlim=(0.01, 70), title=shape, xlabel="Seconds a tree (log scale)")
        panel.set_yticks(ticks, _WORKLOADS)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
