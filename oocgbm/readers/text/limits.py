"""What a text file may ask of memory. Each limit is met before the memory is taken."""

from oocgbm.readers.source import TooLittleMemory, check_width
from oocgbm.readers.table_memory import least_memory

MOST_RECORD_BYTES = 256_000_000
MOST_BLANK_BYTES = 16_000_000  # above the first row
_LEAST_RECORD_BYTES = 1 << 20
# So many take little memory to open, and are refused later with the exact need.
_ALWAYS_OPENED_COLUMNS = 100_000


class TooManyColumns(TooLittleMemory):
    def __init__(self, message: str, width: int = 0) -> None:
        super().__init__(message)
        self.width = width
        self.texts = 0  # about how many of the columns hold text


def most_record_bytes(memory: int) -> int:
    """A record is held twice while its buffer grows."""
    return min(max(memory // 2, _LEAST_RECORD_BYTES), MOST_RECORD_BYTES)


def has_room(width: int, memory: int) -> bool:
    return width <= _ALWAYS_OPENED_COLUMNS or least_memory(width) <= memory


def check_room(place: str, width: int, memory: int, whole_width: int = 0) -> None:
    """`whole_width` is that of the table, if other lines make it wider."""
    check_width(place, width)
    if not has_room(width, memory):
        raise TooManyColumns(f"{place} has {width:,} columns, too many for host_memory", max(width, whole_width))
