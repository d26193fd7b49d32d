"""Tables that are uploaded in one copy arrive as they would one by one."""

import numpy as np

from oocgbm.scan.uploads import put_together
from oocgbm_kernels.records import BUCKET
from simulated_gpu import SimulatedGpu


def test_tables_of_odd_sizes_keep_their_values_and_start_on_aligned_addresses_of_one_buffer():
    tables = [np.array([[1, 2, 3]], np.int32), np.array([(7, 0.5, 2.0, 4)] * 3, BUCKET), np.arange(6).reshape(2, 3).T]
    buffers = put_together(SimulatedGpu(), *tables)
    for buffer, table in zip(buffers, tables, strict=True):
        np.testing.assert_array_equal(buffer, table, strict=True)
    assert [buffer.ctypes.data - buffers[0].ctypes.data for buffer in buffers] == [0, 16, 64]
