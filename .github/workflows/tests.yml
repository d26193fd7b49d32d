name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    env:
      OMP_WAIT_POLICY: passive
      OPENBLAS_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - name: Install PoCL for the tests of OpenCL, and PLINK and bcftools for those of genotypes
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends pocl-opencl-icd plink1.9 plink2 bcftools
      - name: Install OpenMP, which LightGBM needs
        if: runner.os == 'macOS'
        run: brew install libomp
      - run: python -m pip install --editable ".[test,lint]"
      - name: Lint
        if: runner.os == 'Linux'
        run: ruff check . && ruff format --check . && mypy
      - run: python -m pytest -rfEs --numprocesses=auto --dist=loadfile --no-loadscope-reorder
