"""Opens the text files of one table."""

from collections.abc import Sequence
from pathlib import Path

from oocgbm.ingest.source import Spread
from oocgbm.ingest.text.delimited import TextFile
from oocgbm.params import Params


def open_text_shards(
    paths: Sequence[Path], params: Params, header: bool | None, features: int | None, spread: Spread
) -> list[TextFile]:
    """One shard for each path. Each has `notes` for `Source.notes`, and its `order` must be set before it is cut."""
    return [TextFile(path, header) for path in paths]
