"""The same command after a kill or a full disk gives the same store, and repeats only what was under way."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import piece_samples
from oocgbm.binning.build import bin_source
from oocgbm.binning.passes.reading import PieceReader
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm_storage import Store, StoreError, StoreWriter
from piece_samples import PARAMS, sample_frame, small_pieces, write_shards

ROWS = 1500
FRAME = sample_frame(ROWS)
# Rows read so far, at moments in the middle of each pass.
FIRST_PASS, SECOND_PASS = 500, ROWS + 800

# For each line of input, a fork bins the table and kills itself before that many changes to the file system.
KILLER = """
import itertools, json, os, signal, sys
sys.path.append(sys.argv[1])
from oocgbm import build_store
from piece_samples import small_pieces
os.fsync = os.fstat  # A kill loses nothing that has been written, synced or not.
with small_pieces(60_000):
    for line in sys.stdin:
        table, path, params, last_step = json.loads(line)
        if last_step is not None and os.fork():
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
            continue
        steps, calls = itertools.count(), {name: getattr(os, name) for name in ("pwrite", "replace", "unlink", "mkdir")}
        def step(real):
            return lambda *arguments, **options: (
                next(steps) == last_step and os.kill(os.getpid(), signal.SIGKILL) or real(*arguments, **options)
            )
        vars(os).update({name: step(real) for name, real in calls.items()})
        build_store(table, path, params | {"verbosity": -1, "overwrite": True})
        if last_step is not None:
            os._exit(0)
        vars(os).update(calls)
        print(next(steps), flush=True)
"""


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return bin_source(FRAME, tmp_path_factory.mktemp("whole"), Params.parse(PARAMS))


@pytest.fixture
def table(tmp_path):
    return write_shards(FRAME, tmp_path / "table", ["csv", "csv.gz", "parquet"], [700, 800, 1300])


@pytest.fixture
def run(table, tmp_path):
    def run(**params):
        with small_pieces(60_000):
            return bin_source(table, tmp_path / "store", Params.parse(PARAMS | {"num_threads": 1} | params))

    return run


@pytest.fixture
def readings(monkeypatch):
    """The rows of each piece that a pass has read. The first to end after `fail_at` rows is interrupted instead."""

    class Readings(list):
        fail_at = None

    def watched(*arguments, real=PieceReader.read, **options):
        reading = real(*arguments, **options)
        if seen.fail_at is not None and sum(seen) >= seen.fail_at:
            seen.fail_at = None
            raise KeyboardInterrupt
        seen.append(reading.rows)
        return reading

    seen = Readings()
    monkeypatch.setattr(PieceReader, "read", watched)
    return seen


def assert_whole(store, expected):
    assert store.fingerprint == expected.fingerprint
    assert store.verify() == []
    assert len(os.listdir(store.path)) == len(os.listdir(expected.path))


def interrupt(run, readings, fail_at, **params):
    readings.fail_at = fail_at
    with pytest.raises(KeyboardInterrupt):
        run(**params)


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded its libraries")
def test_kills_at_seeded_points(tmp_path, table, run, expected):
    path, rng = tmp_path / "store", random.Random(5)
    command = [sys.executable, "-c", KILLER, str(Path(piece_samples.__file__).parent)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killer:

        def ask(last_step, threads):
            order = [str(table), str(path), PARAMS | {"num_threads": threads}, last_step]
            print(json.dumps(order), file=killer.stdin, flush=True)
            return int(killer.stdout.readline())

        steps = ask(None, 1)
        for number, start in enumerate(range(0, steps - 10, steps // 4)):
            shutil.rmtree(path)
            old = bin_source(FRAME[:9], path, Params.parse(PARAMS)) if number % 2 else None
            # A second kill comes while the first is being made up for.
            assert ask(rng.randrange(start, min(start + steps // 4, steps)), 1) == -signal.SIGKILL
            ask(rng.randrange(30), 3)
            if (path / "zarr.json").exists():
                assert Store.open(path).verify() == []
                assert Store.open(path).fingerprint in {(old or expected).fingerprint, expected.fingerprint}
            assert_whole(run(overwrite=True, num_threads=rng.choice([1, 3])), expected)


@pytest.mark.parametrize("fail_at", [FIRST_PASS, SECOND_PASS])
def test_no_finished_piece_is_read_again(run, readings, expected, caplog, fail_at):
    interrupt(run, readings, fail_at)
    assert_whole(run(host_memory="20MB"), expected)
    assert sum(readings) == 2 * ROWS
    assert "Continuing" in caplog.text


@pytest.mark.skipif(not hasattr(os, "pwrite"), reason="makes a POSIX call fail")
def test_a_full_disk_keeps_the_work(run, readings, expected, monkeypatch):
    def pwrite(*arguments, real=os.pwrite):
        if sum(readings) > 1.4 * ROWS:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        with pytest.raises(StoreError, match="No space left"):
            run()
    readings.clear()
    assert_whole(run(), expected)
    assert 0 < sum(readings) < ROWS


def test_a_changed_input_starts_afresh_even_with_its_old_size_and_time(run, readings, table, binned, caplog):
    interrupt(run, readings, SECOND_PASS)
    shard = table / "part-0.csv"
    before = shard.stat()
    shard.write_text(shard.read_text().replace(",r5\n", ",r7\n"))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    if os.name != "posix":
        shard.touch()
    assert_whole(run(), binned(FRAME.replace({"id": {"r5": "r7"}}), **PARAMS))
    assert "afresh, since this has changed: the input" in caplog.text


def test_changed_parameters_start_afresh(run, readings, binned, caplog):
    interrupt(run, readings, SECOND_PASS)
    assert_whole(run(max_bin=7), binned(FRAME, max_bin=7, **PARAMS))
    assert "afresh, since this has changed: max_bin" in caplog.text


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("fail_at", "patterns", "damage"),
    [
        (FIRST_PASS, ["*/sample-*", "*/rows-*"], flip_a_bit),
        (SECOND_PASS, ["*/*-rows-1.record", "*/*-bins-0.record", "*/joined-*", "*/findings.record"], flip_a_bit),
        (SECOND_PASS, ["*/cut.record", "features-*"], flip_a_bit),
        (SECOND_PASS, ["*/fragment-*", "bins-*/c/0/0"], Path.unlink),
    ],
)
def test_what_is_damaged_or_lost_is_made_again(tmp_path, run, readings, expected, fail_at, patterns, damage):
    interrupt(run, readings, fail_at)
    for pattern in patterns:
        files = list((tmp_path / "store").glob(pattern))
        assert files, pattern
        for file in files:
            damage(file)
    assert_whole(run(), expected)


def test_a_damaged_fragment_is_named_and_then_made_again(tmp_path, run, readings, expected):
    interrupt(run, readings, SECOND_PASS)
    flip_a_bit(fragment := next((tmp_path / "store").glob("*/fragment-768-*")))
    with pytest.raises(StoreError, match=f"{fragment.name} is damaged"):
        run()
    assert_whole(run(), expected)


def test_a_file_that_changes_between_the_passes_is_an_error(tmp_path, run, table, monkeypatch):
    def begin(*arguments, real=StoreWriter.__init__, **options):
        shard = table / "part-0.csv"
        shard.write_text(shard.read_text().replace("town 1,", "town 2,", 1))
        real(*arguments, **options)

    monkeypatch.setattr(StoreWriter, "__init__", begin)
    with pytest.raises(InputError, match="changed"):
        run()
    assert os.listdir(tmp_path) == ["table"]
