import itertools

from binning_reference import in_batches
from oocgbm.binning.passes.reading import PieceReader
from oocgbm_kernels.cpu.binning import CpuBinner
from piece_samples import sample_frame


def test_batches_that_change_device_and_overflow_the_buffer_give_the_same_store(binned, monkeypatch):
    """CuPy batches get a binner for each GPU. Two for the CPU take the same way through the writer of rows."""
    frame = sample_frame(1000).drop(columns=["id", "town"])
    batches = in_batches(130, frame.drop(columns="y").to_numpy(), frame["y"].to_numpy())
    params = {"categorical_feature": "1,30,69", "chunk_rows": 256}
    expected = binned(batches, **params)

    first, second = CpuBinner(1), CpuBinner(1)
    binners = itertools.cycle([first, first, second])
    monkeypatch.setattr(PieceReader, "_binner", lambda *_: next(binners))
    monkeypatch.setattr("oocgbm.binning.budget.Budget.staging", lambda _, on_gpu: 10_000)  # about 100 rows
    store = binned(batches, **params)
    assert (store.fingerprint, store.verify()) == (expected.fingerprint, [])
