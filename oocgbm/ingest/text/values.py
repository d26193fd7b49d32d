"""What the strings of a typed column mean, by the rules of text files."""

import numpy as np
import pyarrow as pa

from oocgbm.ingest.text.parser import MISSING_WORDS


def numbers_of(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """float64 with NaN for missing values, and which strings are neither those, numbers, booleans nor ISO dates."""
    numbers, is_bad = np.full(len(strings), np.nan), np.zeros(len(strings), bool)
    for index, text in enumerate(strings.to_pylist()):
        word = (text or "").strip().lower()
        try:
            numbers[index] = np.nan if word in ("", *MISSING_WORDS) else float({"true": 1, "false": 0}.get(word, word))
        except ValueError:
            is_bad[index] = True
    return numbers, is_bad


def is_missing(strings: pa.Array) -> np.ndarray:
    """bool: which strings are null, blank or a spelling of missing."""
    numbers, is_bad = numbers_of(strings)
    return np.isnan(numbers) & ~is_bad
