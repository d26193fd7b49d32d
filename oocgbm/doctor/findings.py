"""What the doctor has to say."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["fault", "advice", "note"]
    """A fault is something broken; advice would make runs faster or safer; a note only informs."""
    text: str
    remedy: str = ""
