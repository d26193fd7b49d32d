import numpy as np

from oocgbm.readers.reused_memory import ReusedMemory


def test_a_buffer_is_given_again_only_when_its_last_view_has_gone():
    memory = ReusedMemory()
    view = memory.take(64).view(np.uint64).reshape(2, 4)[1]
    view[:] = 7
    memory.take(64)[:] = 1
    assert view.tolist() == [7] * 4
    assert memory.take(60).tolist() == [1] * 60
    del view
    assert memory.take(64).view(np.uint64)[4:].tolist() == [7] * 4
    assert len(memory.take(65)) == 65
