"""What the readers of sparse files need to know beside an `Opening`."""

from pathlib import Path
from typing import NamedTuple

from oocgbm.readers.annotations import AskedColumns


class FileOptions(NamedTuple):
    """The annotations that are asked for, `scratch_dir`, `transposed` and `encoding`."""

    asked: AskedColumns
    scratch: Path
    is_transposed: bool
    encoding: str | None
