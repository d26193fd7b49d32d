"""Measures oocgbm beside XGBoost, LightGBM and the machine's own limits. docs/performance.md explains each suite.

    python scripts/benchmark.py SUITE [WORKLOAD ...] [--folder DIR] [--json FILE]

Every measurement runs in a process of its own. Stores are kept in the folder, so that suites can share them.
It exits with 1 if a check fails, and names it.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    awkward_input,
    baseline,
    biology,
    clusters,
    cold_start,
    columns,
    cpu,
    falcata_peer,
    few_reads,
    hosts,
    ingest,
    jobs,
    limits,
    long_runs,
    many_models,
    opencl,
    options,
    peers,
    prediction,
    ranking,
    sizes,
    sparse,
    survival,
)
from benchmarks.harness import Bench

SUITES = {
    "gpu": peers.against_xgboost,
    "jobs": jobs.against_xgboost,
    "falcata": falcata_peer.against_falcata,
    "opencl": opencl.jobs,
    "options": options.round_costs,
    "budget": limits.budget_and_kernel,
    "links": limits.links,
    "scaling": limits.scaling,
    "sizes": sizes.proofs,
    "few-reads": few_reads.long_runs,
    "many": many_models.shared_scans,
    "columns": columns.reads,
    "sparse": sparse.against_peers,
    "baseline": baseline.against_other_version,
    "cpu": cpu.against_lightgbm,
    "ranking": ranking.against_lightgbm,
    "survival": survival.against_xgboost,
    "cpu-scans": cpu.out_of_core,
    "predict": prediction.against_lightgbm,
    "cold-start": cold_start.commands,
    "clusters": clusters.on_clusters,
    "hosts": hosts.across_hosts,
    "ingest": ingest.binning,
    "biology": biology.own_files,
    "shards": awkward_input.small_shards,
    "wide-input": awkward_input.wide_tables,
    "checkpoints": long_runs.checkpoints,
    "flat-memory": long_runs.flat_memory,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("workloads", nargs="*", help="by default, all of the suite's")
    parser.add_argument("--folder", type=Path, help="for the stores; one in RAM keeps the disk out of the figures")
    parser.add_argument(
        "--disk", type=Path, default=Path(tempfile.gettempdir()), help="a folder on the disk to measure"
    )
    parser.add_argument("--scale", type=float, default=1, help="shrink rows and budgets, to try the script out")
    parser.add_argument("--timeout", type=float, help="ingest, few-reads: end a measurement after so many seconds")
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if importlib.util.find_spec("cupy") else "cpu",
        help="for the suites that run on either; by default the GPU, with CuPy",
    )
    parser.add_argument(
        "--corpus", type=Path, help="sparse: a folder that has a folder of texts for each of two classes"
    )
    parser.add_argument("--baseline", type=Path, help="baseline: a checkout of the version to compare with")
    parser.add_argument("--json", type=Path, help="add the results to this file, one object a line")
    arguments = parser.parse_args()

    def record(result: dict[str, object]) -> None:
        if arguments.json:
            with arguments.json.open("a", encoding="utf-8") as file:
                print(json.dumps(result), file=file)

    with tempfile.TemporaryDirectory() as temporary:
        options = {name: getattr(arguments, name) for name in ("timeout", "device", "corpus", "baseline")}
        bench = Bench(arguments.folder or Path(temporary), arguments.disk, arguments.scale, record, **options)
        bench.folder.mkdir(parents=True, exist_ok=True)
        SUITES[arguments.suite](bench, arguments.workloads)
    for failure in bench.failures:
        print(f"FAILED: {failure}")
    return 1 if bench.failures else 0


if __name__ == "__main__":
    sys.exit(main())
