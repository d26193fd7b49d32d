"""`Names` behaves like a list of the same strings, without being one."""

import pickle
import random

import numpy as np
import pytest

from oocgbm_storage import Names
from oocgbm_storage import names as names_module
from oocgbm_storage.names import ABSENT

LISTS = {
    "empty": [],
    "plain": ["age", "", "a b", "age", "Column_4", "ab", "a", ""],
    "unicode": ["größe", "x", "名前", "\ud800", "x\0", "größe"],
    "defaults": [f"Column_{number}" for number in range(12)],
    "later defaults": [f"Column_{number}" for number in range(95, 105)],
    "nearly defaults": [*(f"Column_{number}" for number in range(11)), "Column_011"],
}
STRANGERS = ["Column_12", "Column_01", "Column_94", "Column_-1", "Column_٣", "Column_1\n", "ag", "Column_" + "9" * 5000]


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(names_module, "RUN_LENGTH", 5)


@pytest.mark.parametrize("listed", LISTS.values(), ids=LISTS)
def test_names_act_like_their_list(listed):
    names = Names.of(iter(listed))
    assert list(names) == listed
    assert names == listed == names == Names.of(listed) == pickle.loads(pickle.dumps(names))
    assert names != [*listed, "more"]
    assert [names[index] for index in np.arange(-len(listed), len(listed))] == listed * 2
    for part in (slice(2, 7), slice(None, None, -2), slice(5, 1), slice(-3, 99)):
        assert list(names[part]) == listed[part]
        assert Names.from_utf8(*names[part].utf8()) == names[part] == Names.of(listed[part])
    chosen = random.Random(0).choices(range(len(listed)), k=2 * len(listed))
    assert list(names.take(chosen)) == [listed[index] for index in chosen]
    assert list(Names.join([names, ["z"], names[1:]])) == [*listed, "z", *listed[1:]]
    new = {index: f"new {index}" for index in chosen[:4]}
    assert list(names.replaced(list(new), list(new.values()))) == [new.get(*pair) for pair in enumerate(listed)]
    for beyond in (lambda: names[len(listed)], lambda: names.take([len(listed)]), lambda: names.take([-1])):
        with pytest.raises(IndexError):
            beyond()


@pytest.mark.parametrize("shares_hashes", [False, True])
@pytest.mark.parametrize("listed", LISTS.values(), ids=LISTS)
def test_names_are_found_as_in_their_list(listed, shares_hashes, monkeypatch):
    if shares_hashes:
        monkeypatch.setattr(names_module, "hash", len, raising=False)
    names, wanted = Names.of(listed), [*STRANGERS, *reversed(listed)]
    assert names.find(wanted).tolist() == [listed.index(name) if name in listed else ABSENT for name in wanted]
    assert [name in names for name in [*wanted, 3]] == [name in listed for name in [*wanted, 3]]
    assert list(map(names.index, listed)) == list(map(listed.index, listed))
    assert names.repeats().tolist() == [index for index, name in enumerate(listed) if name in listed[:index]]
    with pytest.raises(ValueError, match="not among"):
        names.index("ag")


def test_names_with_the_same_letters_differ_by_where_they_are_cut():
    assert Names.of(["ab", "c"]) != Names.of(["a", "bc"])


def test_default_names_take_no_memory_however_they_are_made():
    joined = Names.join([Names.defaults(7), LISTS["defaults"][7:]])
    assert (joined.are_defaults, joined.nbytes) == (True, 0)
    assert (joined[3:].are_defaults, joined[3:].nbytes) == (False, 0)
    assert not Names.of(LISTS["nearly defaults"]).are_defaults
    assert Names.defaults(10**12).index("Column_999999999999") == 10**12 - 1
