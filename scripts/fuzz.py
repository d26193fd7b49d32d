"""Feeds damaged CSV, LibSVM and model files to their readers, and fails on a traceback, a crash or a hang.

    python scripts/fuzz.py --seconds 300
    python scripts/fuzz.py --seconds 300 --check-bounds

A file must be read or refused with an `InputError`. Text must also give the same rows whole, in small chunks and cut
into pieces. A case follows from its seed alone: `--seed N --cases 1` repeats it, and leaves its file in `--folder`.
"""

import argparse
import contextlib
import faulthandler
import functools
import gzip
import itertools
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# The first case compiles the readers.
HANG_SECONDS = 120
TABLES = [
    'y,name,when,x\n1,"a ""b""\nc",2020-01-31 10:30,1.5e-7\n0,d,NA,-0.12345678901234567\n1,d,2021-02-01,\n',
    "Title;;\r\n\r\ny;x;z\r\n1;1.234,5;true\r\n0;2,5;FALSE\r\n;;\r\n",
    "1\t2\t31/01/2020\n3\t\t1/2/2020\n5\t6\t\n",
    ' a  b "c d"\r1 2 "x y"\r3 4 z \r',
    "shop,x,y\n" + "a,0,1.5\nb,1,8\n" * 3 + "shop,x,y\nTotal,3,28.5\n",
    '"y" "x"\n"1" 0 2\n"2" 8 NA\n',
    "x\n1\n\n2\n",
    "1,2,3\n4,5,6\n7,8,9\n" * 20,
]
LIBSVM = ["# c\n1 qid:7 1:0.5 3:1e3 # d1\r\n0 qid:7 3:2\n2 qid:8\n", "0 0:1\n8\n-1 5:nan 2:0.12345678901234567\n" * 5]
SPLINTERS = [
    *(bytes([byte]) for byte in b'\n\r\t ,;|"#:.-+e019\0\xe9\xff=[]{}\\'),
    *b'"" ," ", \xef\xbb\xbf \xe2\x88\x92 \xc2\xa0 qid: sep=; nan inf NA true 1e999 1e-999 -1 2147483648'.split(),
    *b"99999999999999999999 1000000000000: 0000-00-00 9999-12-31T24:60:60+99:99 01/02/03 1,234 Tree=0 null".split(),
    *(b"\r\n", b"0" * 70, b" " * 40, b"x" * 70_000),
]
OPTIONS = {
    "header": [True, False],
    "bad_rows": ["skip", "missing"],
    "delimiter": [",", ";", "tab", "space", "#", ":"],
    "decimal": ["point", "comma"],
    "date_order": ["dmy", "ymd"],
    "encoding": ["utf-16", "cp1252", "shift_jis", "utf-7"],
    "skip_lines": [1, 3],
    "totals_row": ["skip"],
    "missing_values": ["1,x"],
    "label": ["none"],
}


def damage(content: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.choice([1, 1, 2, 3, 10])):
        start = rng.randint(0, len(content))
        stop = min(start + rng.choice([0, 0, 0, 1, 1, 1, 2, 8, 40, len(content)]), len(content))
        elsewhere = rng.randint(0, len(content))
        new = [b"", rng.randbytes(2), content[elsewhere : elsewhere + 30], *rng.choices(SPLINTERS, k=4)]
        content = content[:start] + rng.choice(new) + content[stop:]
    return content


def try_text(samples: list[str], path: Path, rng: random.Random) -> None:
    import numpy as np

    from oocgbm.errors import InputError
    from oocgbm.params import Params
    from oocgbm.readers.inputs import open_source
    from oocgbm.readers.precedent import Precedent
    from oocgbm.readers.source import ColumnKind, ReadLimits, ReadRules, TextInEmptyColumns, one_by_one

    content = damage(rng.choice(samples).encode(rng.choice(["utf-8"] * 19 + ["utf-16"])), rng)
    if rng.random() < 0.1:
        content = gzip.compress(content, mtime=0)
        content = damage(content, rng) if rng.random() < 0.5 else content
    path.write_bytes(content)
    settings = {name: rng.choice(values) for name, values in OPTIONS.items() if rng.random() < 0.12}
    params = Params.parse(settings | {"host_memory": "100MB"})
    source = open_source(path, params, header=params.header, precedent=Precedent(rng.choice([(), (), "abc"])))
    kinds = source.schema.all_kinds()
    columns = np.array(rng.sample(range(len(kinds)), rng.randint(0, min(len(kinds), 6))), np.int64)
    as_text = frozenset(column for column in columns.tolist() if kinds[column] == ColumnKind.TEXT or rng.random() < 0.1)
    rules = ReadRules(as_text, (rng.randrange(len(kinds)),) * rng.randint(0, 1), params.bad_rows)

    def read(parts: Iterable[Any], memory: int) -> list[str] | None:
        """None if the file is refused."""
        rows = []
        with contextlib.suppress(InputError, TextInEmptyColumns):
            for batch in (batch for part in parts for batch in part.batches(columns, ReadLimits(memory, 2), rules)):
                for row, cells in enumerate(batch.values[:, batch.positions].tolist()):
                    for index, names in batch.dictionaries.items():
                        cells[index] = None if np.isnan(cells[index]) else names[int(cells[index])].as_py()
                    rows.append(repr((batch.place(row), cells, [column[row].as_py() for column in batch.verbatim])))
            return rows
        return None

    def cut() -> Iterable[Any]:
        for piece in source.pieces(rng.randint(1 + len(content) // 20, 1 + len(content)), one_by_one):
            yield from piece.parts(None)

    whole = read(source.parts(), 1 << 26)
    assert whole == read(source.parts(), rng.randint(1, 3000)), "small chunks give other rows"
    assert whole == read(cut(), 1 << 26), "pieces give other rows"
    if whole is None:
        raise InputError


@functools.cache
def make_models() -> list[bytes]:
    import lightgbm
    import numpy as np

    table = np.random.default_rng(0).integers(0, 40, (300, 3)).astype(float)
    settings = {"num_leaves": 4, "min_data_per_group": 2, "cat_smooth": 1, "verbosity": -1, "num_threads": 1}
    models = []
    for objective in ({"objective": "binary"}, {"objective": "multiclass", "num_class": 2}):
        data = lightgbm.Dataset(table, (table[:, 0] % 3 == 0) ^ (table[:, 1] > 30), categorical_feature=[0])
        text = lightgbm.train(settings | objective, data, 2).model_to_string()
        # Damage among the parameters would show little.
        models.append(text[: text.index("[boosting")] + "[max_bin: 255]\n" + text[text.index("end of parameters") :])
    own_lines = 'category_names={"0": ["a", "b"]}\nlabel_classes=["no", "yes"]\nfeature_infos='
    return [model.encode() for model in (*models, models[0].replace("feature_infos=", own_lines))]


def try_model(path: Path, rng: random.Random) -> None:
    import numpy as np

    import oocgbm

    path.write_bytes(damage(rng.choice(make_models()), rng))
    booster = oocgbm.Booster(model_file=path)
    values = [0, 1, 5, 39, -1, 1e300, np.inf, np.nan]
    table = np.array([rng.choices(values, k=booster.num_feature()) for _ in range(20)])
    with warnings.catch_warnings(action="ignore"):
        booster.predict(table, verbosity=-1)
    text = booster.model_to_string()
    assert oocgbm.Booster(model_str=text).num_trees() == booster.num_trees()


READERS = {
    "text": functools.partial(try_text, TABLES),
    "libsvm": functools.partial(try_text, LIBSVM),
    "model": try_model,
}


def run_case(reader: str, seed: int, folder: Path) -> str:
    from oocgbm.errors import InputError

    try:
        READERS[reader](folder / "case", random.Random(seed))
    except InputError:
        return "refused"
    except Exception as error:
        error.add_note(f"repeat with: --readers {reader} --seed {seed} --cases 1")
        raise
    return "read"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--cases", type=int, help="the most for each reader")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--folder", type=Path, help="where to write the file of each case")
    parser.add_argument("--check-bounds", action="store_true", help="compile the readers with checks on every index")
    arguments = parser.parse_args()

    outcomes: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.check_bounds:
            # numba reads these on import, and its cache does not tell checked code from unchecked.
            os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=scratch)
        folder, stop = arguments.folder or Path(scratch), time.monotonic() + arguments.seconds
        print(f"after a crash or a hang, the file is {folder / 'case'}", file=sys.stderr)
        faulthandler.enable()
        for seed in itertools.islice(itertools.count(arguments.seed), arguments.cases):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            outcomes.update((reader, run_case(reader, seed, folder)) for reader in arguments.readers)
            if time.monotonic() > stop:
                break
        faulthandler.cancel_dump_traceback_later()
    for reader in arguments.readers:
        print(f"{reader}: {outcomes[reader, 'read']:,} read, {outcomes[reader, 'refused']:,} refused")


if __name__ == "__main__":
    main()
