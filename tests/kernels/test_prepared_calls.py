"""`Kernels.prepare`, whose calls a GPU replays as a graph once they recur."""

from functools import partial

import numpy as np


def test_prepared_calls_run_once_each_time_on_what_the_buffers_then_hold(device):
    words, totals = device.zeros((2, 1000), np.uint32), device.zeros(2, np.int64)
    run = device.kernels.prepare([partial(device.kernels.add_word_sums, words, 1, None, totals)] * 2)
    assert device.get(totals).tolist() == [0, 0]
    for turn in range(1, 7):
        device.upload(words, np.full((2, 1000), turn, np.uint32))
        run()
        assert device.get(totals).tolist() == [1000 * turn * (turn + 1)] * 2
