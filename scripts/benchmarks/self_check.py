"""What the self-check costs a round on a GPU: each round is timed once with it and once without."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import oocgbm
from oocgbm.params import Params
from oocgbm.runtime.devices import choose_device
from oocgbm.scan import row_tables as rows
from oocgbm.streaming.pager import Pager
from oocgbm.streaming.row_state import RowArray
from oocgbm_kernels.cuda.compiler import load_kernel

_PAIRS_OF_RUNS = 3


def share_of_a_round(store: Path, params: dict[str, Any], rounds: int) -> dict[str, float]:
    """The root's totals cannot be switched off, so all the time of starting a tree counts as the check's too."""
    data, starting = oocgbm.Dataset(store), list[float]()
    start_trees, device = rows.TrainingRows.start_trees, choose_device(Params.parse(params))

    def timed_start(*arguments: Any, **options: Any) -> Any:
        device.synchronize()
        started = time.perf_counter()
        totals = start_trees(*arguments, **options)
        starting.append(time.perf_counter() - started)
        return totals

    differences, checked = [], []
    # Rounds without the check leave the sums wrong.
    with mock.patch.object(RowArray, "verify"), mock.patch.object(rows.TrainingRows, "start_trees", timed_start):
        for _ in range(_PAIRS_OF_RUNS):
            even, odd = (_round_seconds(data, params, rounds, device.kernels, parity) for parity in (0, 1))
            for index in range(2, rounds):
                with_check, without = (odd[index], even[index]) if index % 2 else (even[index], odd[index])
                differences.append(with_check - without)
                checked.append(with_check)
    switched, start = (statistics.median(seconds) / statistics.median(checked) for seconds in (differences, starting))
    return {"checks_share_of_a_round": switched + start, "of_which_starting_a_tree": start}


def _do_nothing(*arguments: Any, **options: Any) -> tuple[()]:
    """A mock would take longer than some of the steps that it replaces."""
    return ()


def _any_sums(array: RowArray, *arguments: Any, **options: Any) -> Any:
    return array._drift


def _round_seconds(data: oocgbm.Dataset, params: dict[str, Any], rounds: int, kernels: Any, parity: int) -> list[float]:
    """The rounds of this parity have the check."""

    @functools.cache
    def without_sums(file_name: str, name: str, defines: tuple[str, ...] = ()) -> Callable[..., None]:
        return load_kernel(file_name, name, (*defines, "WITHOUT_WORD_SUMS"))

    def prepare_both(calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
        with mock.patch.object(kernels, "_kernel", with_sums):
            checked = prepare(calls)
        with mock.patch.object(kernels, "_kernel", without_sums):
            unchecked = prepare(calls)
        return lambda: checked() if kernels._kernel is with_sums else unchecked()

    with_sums, prepare = kernels._kernel, kernels.prepare
    steps = [(RowArray, "_runs"), (Pager, "_note_copy_from_ram")]
    with mock.patch.object(kernels, "prepare", prepare_both), contextlib.ExitStack() as switched_off:

        def switch(env: Any) -> None:
            switched_off.close()
            if env.iteration % 2 != parity:
                switched_off.enter_context(mock.patch.object(kernels, "_kernel", without_sums))
                switched_off.enter_context(mock.patch.object(RowArray, "_mark", _any_sums))
                for owner, name in steps:
                    switched_off.enter_context(mock.patch.object(owner, name, _do_nothing))

        switch.before_iteration = True  # type: ignore[attr-defined]
        return oocgbm.train(params, data, rounds, callbacks=[switch]).report["round_seconds"]
