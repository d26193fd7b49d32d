import pytest

from oocgbm.modes.refresh_pace import Pace, usual_counts


def rounds_of(looks_find, refreshes_find):
    pace, looks, refreshes = Pace(), [], []
    for index in range(1000):
        if pace.refreshes(index):
            refreshes.append(index)
            if pace.looks(index):
                looks.append(index)
                pace = pace.after_look(index, looks_find)
            pace = pace.after_refresh(index, refreshes_find)
    return looks, refreshes


def test_looks_and_refreshes_that_find_little_become_rare():
    assert rounds_of(False, False) == (
        [0, 1, 4, 50, 100, 200, 400, 800],
        [0, 1, 4, 25, 50, 75, 100, 150, 200, 400, 600, 800],
    )


def test_they_go_on_while_they_find_much():
    assert rounds_of(False, True)[1] == [0, 1, 4, 25, 50, 75, *range(100, 1000, 50)]
    assert rounds_of(True, True)[0] == [0, 1, 4, *range(25, 1000, 25)]


@pytest.mark.parametrize(
    ("rounds", "refresh", "counts"), [(1000, None, (24, 8)), (2, None, (2, 2)), (100, 25, (6, 6)), (5, 2, (4, 4))]
)
def test_the_counts_that_plans_expect(rounds, refresh, counts):
    assert usual_counts(rounds, refresh) == counts
