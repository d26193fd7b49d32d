#!/usr/bin/env bash
# Runs the OpenCL tests under Oclgrind, which simulates a device and reports data races and stray accesses.
# It has Apple's local memory and work-groups. For the tests named "apple" it also lacks float64 and 64-bit atomics.
#
# Usage: scripts/check_opencl_races.sh [PYTEST ARGUMENTS]. Oclgrind is slow, so by default it takes a choice of tests.
set -euo pipefail
cd "$(dirname "$0")/.."

log="$(mktemp)"
trap 'rm -f "$log"' EXIT
(($#)) || set -- tests/end_to_end/test_opencl.py::test_every_mode_gives_the_cpus_trees_metrics_and_predictions

simulate() {
    local names="$1" options="$2"
    shift 2
    oclgrind --data-races --uniform-writes --check-api --local-mem-size 32768 --max-wgsize 256 --disable-pch \
        --build-options "$options" --log "$log" python -m pytest -m opencl -k "$names" "$@"
    # Oclgrind's own exit status ignores what it finds.
    if [[ -s "$log" ]]; then
        head -n 100 "$log"
        exit 1
    fi
}

simulate apple -cl-ext=-cl_khr_fp64,-cl_khr_int64_base_atomics "$@"
simulate "not apple" -cl-ext=+cl_khr_fp64 "$@"
echo "Oclgrind found nothing."
