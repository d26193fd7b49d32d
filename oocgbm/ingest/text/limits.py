"""What a text file may ask of memory. Each limit is met before the memory is taken."""

from oocgbm.errors import InputError
from oocgbm.ingest.source import check_width

MOST_RECORD_BYTES = 256_000_000
MOST_BLANK_BYTES = 16_000_000  # above the first row
_LEAST_RECORD_BYTES = 1 << 20
# Opening a file takes this for a column's name and its first values. Any use of the table takes much more, and is
# refused later with the exact need.
_OPENING_BYTES_PER_COLUMN = 200
_ALWAYS_OPENED_COLUMNS = 500_000


def most_record_bytes(memory: int) -> int:
    """A record is held twice while its buffer grows."""
    return min(max(memory // 2, _LEAST_RECORD_BYTES), MOST_RECORD_BYTES)


def check_room(place: str, width: int, memory: int) -> None:
    check_width(place, width)
    if width > max(memory // _OPENING_BYTES_PER_COLUMN, _ALWAYS_OPENED_COLUMNS):
        raise InputError(f"{place} has {width:,} columns, too many for host_memory; raise it")
