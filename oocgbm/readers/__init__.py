"""Turns files, arrays and frames into batches of rows, for binning and prediction alike.

Start at `source`, which defines what every input becomes, and at `inputs.open_source`, the way in. `folders/` finds the
files, `formats` tells them apart, `text/` and `typed/` read them, and `files` joins them into one table. `objects/`
takes input from Python, and `values/` says what cells mean. A sparse table's batches are `sparse_rows`.
`genotypes/` reads cohorts through `by_feature/`, and their batches are `packed_genotypes`. `sparse_files/` reads
single cells and sparse matrices. `joining` adds other tables' columns by id.
`lightgbm/` reads the bins in a binary Dataset of LightGBM.

To add a file format:

1. If its metadata gives the number of rows, subclass `typed.table.StoredTable` in a new module of `typed/`, and return
   the class from `formats.find_opener`. If only reading a file tells its rows, as with JSON Lines, subclass
   `shard.Shard` and `source.Part` instead. The docstring of `Shard` says what they must do.
   `find_opener` sees a file's bytes as they are stored, so a format that comes gzipped needs a case of its own.
   A format of genotypes needs only a function that returns a `GenotypeFile`, in `formats.find_genotype_opener`.
2. Remove the format from `formats._UNREAD_FORMATS`, and its refusal from `tests/readers/test_formats.py`, if there.
3. If the format is stored as a folder, recognise it wherever `folders/paths.py` calls `_is_zarr`, or the files in it
   are taken for shards. Test for it first in `find_opener`, which takes every folder for zarr. Add its metadata file to
   `_ZARR_METADATA` in `oocgbm/files/origins.py`, which stops an output from replacing a file deep in such a folder.
4. List the format in the help of `bin` in `oocgbm/cli/commands.py`, and under "File formats" in `docs/input.md`.
   A library that it needs becomes an extra in `pyproject.toml`.
"""
