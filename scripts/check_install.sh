#!/usr/bin/env bash
# Installs oocgbm outside the checkout, from a built wheel and from a git URL, and times a cold `oocgbm demo` in each.
# Fails if a demo fails or takes a minute. The wheel holds the working tree; the git URL, the last commit.
#
#     scripts/check_install.sh [EXTRA]        EXTRA is cuda12 or cuda13, to run on a GPU
set -euo pipefail

readonly limit_seconds=60
checkout="$(cd "$(dirname "$0")/.." && pwd)"
package="oocgbm${1:+[$1]}"
folder="$(mktemp -d)"
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1

status=0
for source in wheel git; do
    "${PYTHON:-python3}" -m venv "$source"
    if [[ "$source" == wheel ]]; then
        wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
        url="file://$(echo "$folder"/dist/oocgbm-*.whl)"
    else
        # Older versions of pip take a URL without a host for a path.
        url="git+file://localhost$checkout"
    fi
    "$source/bin/pip" install --quiet "$package @ ${url// /%20}"

    echo "== From $source;$(uptime | grep -o ' load average.*')"
    SECONDS=0
    # Empty caches, so that the time includes every compilation.
    NUMBA_CACHE_DIR="$folder/$source/numba" CUPY_CACHE_DIR="$folder/$source/cupy" CUDA_CACHE_DISABLE=1 \
        "$source/bin/oocgbm" demo
    echo "== From $source, the demo took $SECONDS s of the $limit_seconds s allowed"
    ((SECONDS < limit_seconds)) || status=1
done
exit "$status"
