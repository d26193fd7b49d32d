#!/usr/bin/env bash
# Installs oocgbm and its test extra at the lower bounds of pyproject.toml, in a temporary environment, and runs the
# quick part of the suite there. It needs Python 3.11, since some of those versions have no wheels for later ones.
#
#     scripts/check_lower_bounds.sh [PYTEST_ARGUMENT...]        by default, the quick part
set -euo pipefail

# The tests that lean on other packages. The rest mostly try oocgbm's own arithmetic, and long runs.
readonly quick_part=(
    tests/cli
    tests/dask_cluster
    tests/distributed/test_{large_messages,training_on_clusters}.py
    tests/sklearn
    tests/{end_to_end/test_any_format.py,columns/test_expectations.py,readers}
    tests/{end_to_end/test_object_storage.py,files}
    tests/kernels
    tests/{model,prediction,test_booster.py}
    tests/releases
    tests/storage
    tests/{datasets/test_frame_columns.py,plotting}
)

cd "$(dirname "$0")/.."
folder="$(mktemp -d)"
trap 'rm -rf "$folder"' EXIT
"${PYTHON:-python3.11}" -m venv "$folder/environment"
source "$folder/environment/bin/activate"
python -m pip install --quiet uv
uv pip install --resolution lowest-direct --editable '.[test]'

unset PYTHONPATH PYTHONDONTWRITEBYTECODE
# The old numba would replace the kernels that are cached in the checkout.
export NUMBA_CACHE_DIR="$folder/numba" OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1
(($#)) || set -- "${quick_part[@]}"
python -m pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder "$@"
