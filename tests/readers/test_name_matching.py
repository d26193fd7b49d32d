"""`match_names` against a plain restatement of its rule."""

import random

from oocgbm.readers.name_matching import ABSENT, match_names, plain_name


def match_one(name, wanted, names):
    if name in names:
        return names.index(name)
    rivals = [other for other in wanted if other not in names and plain_name(other) == plain_name(name)]
    near = [at for at, other in enumerate(names) if other not in wanted and plain_name(other) == plain_name(name)]
    return near[0] if len(rivals) == len(near) == 1 else ABSENT


def test_a_name_matches_its_equal_or_else_its_only_near_namesake():
    words = ["a b", "A_b", "a  B", "é", "e\u0301", "É", "x", "X", "", "Column_0", "column_0", "Column_1"]
    draw = random.Random(0)
    for _ in range(1000):
        wanted, names = (draw.choices(words, k=draw.randrange(6)) for _ in range(2))
        expected = range(len(names)) if wanted == names else [match_one(name, wanted, names) for name in wanted]
        assert match_names(wanted, names).tolist() == list(expected)
