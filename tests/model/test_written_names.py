"""The names in the model text, against a plain restatement of the rule."""

import json
import random
import re

import pytest

from oocgbm.model import written_names as module
from oocgbm.model.written_names import with_originals, written_names
from oocgbm_storage import Names


def one_by_one(names):
    """A safe name stays the first time. Any other is made plain, and gains its index until it is new."""
    stays = [re.fullmatch(r"\w+", name) and name not in names[:index] for index, name in enumerate(names)]
    written = [name if is_kept else None for name, is_kept in zip(names, stays, strict=True)]
    for index, name in enumerate(names):
        if not stays[index]:
            plain = re.sub(r"\W", "_", name) or f"Column_{index}"
            while plain in written:
                plain += f"_{index}"
            written[index] = plain
    return written


def test_clashing_names_gain_their_index_in_turn():
    words = ["", "Column_0", "Column_1", *(f"a{x}" for x in " :_"), *(f"a{x}{x}{n}" for x in " _" for n in range(4))]
    words += ["a  1 1", "a__1_1", "a  2 3", "a  2 2"]
    draw = random.Random(0)
    for _ in range(500):
        names = draw.choices(words, k=draw.randrange(1, 8))
        written, changed = written_names(Names.of(names))
        assert list(written) == one_by_one(names)
        assert changed.tolist() == [index for index, name in enumerate(names) if written[index] != name]


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_original_names_are_read_in_pieces_whatever_they_hold(separators, monkeypatch):
    monkeypatch.setattr(module, "_PIECE_LETTERS", 3)
    names = ['","2":"', ",", "\\", '\\","4":"', "", "}", "x", '"', "\ud800", "last"]
    text = json.dumps(dict(enumerate(names[:-1])), separators=separators)
    assert list(with_originals(Names.of(["last"] * len(names)), text)) == names
