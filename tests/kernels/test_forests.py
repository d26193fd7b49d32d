"""The kernels of prediction."""

import lightgbm
import numpy as np
import pytest
import scipy.sparse

from lightgbm_models import awkward_table, chain_text, model_text
from oocgbm.model.forest import Forest
from oocgbm.model.text_reader import parse_model
from oocgbm.prediction.contributions import Explainer
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.forest_records import (
    CATEGORY_RULE,
    SHAP_SCRATCH_BYTES,
    SPLIT,
    STORED_COLUMN,
    ZERO_RULE,
    RowEntries,
)

RICHEST = "multiclass with categories"


def awkward_rows(forest, dtype):
    """Ordinary rows, extreme ones, and those on and beside each threshold."""
    thresholds = forest.splits["threshold"].astype(dtype)
    values = [0, 1e-36, -1e-36, 1e-44, np.nan, np.inf, -np.inf, -1, -0.5, 1e4, 3e38, *thresholds]
    values += [*np.nextafter(thresholds, np.inf), *np.nextafter(thresholds, -np.inf)]
    return np.vstack([awkward_table()[0][:300], np.repeat(values, 6).reshape(-1, 6)]).astype(dtype)


def layouts(device, rows):
    """The rows by row, by column, and as part of a table that is too wide for a GPU's shared memory."""
    wide = np.zeros((len(rows), 1000), rows.dtype)
    wide[:, : 2 * rows.shape[1] : 2] = rows
    return device.put(rows), device.put(rows.T.copy()).T, device.put(wide)[:, ::2]


@pytest.fixture(params=[False, True], ids=["whole", "cut"])
def launches(request, monkeypatch):
    """With tiny limits, a GPU cuts even these jobs by rows and by trees."""
    if request.param:
        monkeypatch.setattr("oocgbm_kernels.cuda.forest_kernels._WALK_STEPS", 64)
        monkeypatch.setattr("oocgbm_kernels.cuda.forest_kernels._SHAP_STEPS", 256)
        monkeypatch.setattr("oocgbm_kernels.cuda.forest_kernels._ROWS_THAT_FILL_A_MULTIPROCESSOR", 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["monotone", RICHEST, "zero as missing", "one leaf"])
def test_scores_and_leaves_are_lightgbms(device, kind, dtype, launches):
    model, theirs = parse_model(model_text(kind)), lightgbm.Booster(model_str=model_text(kind))
    forest, trees = Forest.from_model(model), len(model.trees)
    rows, loaded = awkward_rows(forest, dtype), device.forest_kernels.load(forest)
    for cells in layouts(device, rows):
        scores = device.zeros((model.trees_per_round, len(rows)), np.float64)
        leaves = device.zeros((len(rows), trees), np.int32)
        for some in (range(1), range(1, trees)):
            for part in (slice(200), slice(200, None)):
                device.forest_kernels.walk(loaded, cells[part], some, scores[:, part])
                device.forest_kernels.walk(loaded, cells[part], some, leaves.T[:, part])
        np.testing.assert_array_equal(device.get(scores).T.squeeze(), theirs.predict(rows, raw_score=True))
        np.testing.assert_array_equal(device.get(leaves), theirs.predict(rows, pred_leaf=True).reshape(-1, trees))


def test_bins_follow_each_rule(device):
    """Each tree is one split, of bins 0 to 5 and of the largest bin."""
    splits = np.zeros(6, SPLIT)
    splits["threshold"], splits["largest"] = [2, 2, 2, 4, 65534, 0], [65535, 4, 4, 4, 65535, np.inf]
    splits["rule"][[3, 5]], splits["zero"][3] = (ZERO_RULE, CATEGORY_RULE), 1
    splits["children"] = ~(np.arange(0, 12, 2)[:, None] + [[0, 1, side] for side in (0, 0, 1, 1, 0, 1)])
    sets = np.array([0, 1]), np.array([0b10010], np.uint32)
    forest = Forest(splits, np.arange(6, dtype=np.int32), np.arange(7), np.zeros(12), *sets)
    for cells in layouts(device, np.array([[0, 1, 2, 3, 4, 5, 65535]], np.uint16).T):
        leaves = device.zeros((7, 6), np.int32)
        device.forest_kernels.walk(device.forest_kernels.load(forest), cells, range(6), leaves.T)
        sides = ["".join(map(str, line)) for line in device.get(leaves).T]
        assert sides == ["0001111", "0001100", "0001111", "0100011", "0000001", "1011011"]


def test_a_deep_tree(device):
    forest, rows = Forest.from_model(parse_model(chain_text(700))), np.arange(-1.0, 703)[:, None]
    scores = device.zeros((1, len(rows)), np.float64)
    device.forest_kernels.walk(device.forest_kernels.load(forest), device.put(rows), range(1), scores)
    np.testing.assert_array_equal(device.get(scores), rows.T.clip(0, 700))


@pytest.mark.parametrize("classes", [1, 3])
def test_rows_with_a_margin_stop(device, classes):
    text = model_text(RICHEST if classes > 1 else "monotone")
    forest, rows = Forest.from_model(parse_model(text)), awkward_table()[0]
    scores = np.random.default_rng(0).integers(-4, 5, (classes, len(rows))) / 4
    ranked = np.sort(scores if classes > 1 else [scores[0], -scores[0]], axis=0)
    stops = ranked[-1] - ranked[-2] > 0.5
    raw = device.put(np.vstack([scores, np.zeros(len(rows))]))
    device.forest_kernels.mark_stopped(raw[:-1], 0.5, raw[-1])
    device.forest_kernels.walk(device.forest_kernels.load(forest), device.put(rows), range(classes), raw[:-1], raw[-1])
    first_round = lightgbm.Booster(model_str=text).predict(rows, num_iteration=1, raw_score=True)
    assert 0 < stops.mean() < 1
    np.testing.assert_array_equal(device.get(raw), np.vstack([scores + first_round.T * ~stops, stops]))


@pytest.mark.parametrize(("kind", "dtype"), [(RICHEST, np.float32), ("zero as missing", np.float64)])
def test_contributions_are_lightgbms_and_the_cpus_bits(device, kind, dtype, launches):
    model = parse_model(model_text(kind))
    forest, trees = Forest.from_model(model), len(model.trees)
    rows, explainer = awkward_rows(forest, dtype), Explainer.from_model(model, forest)
    found = []
    for own in (device, CpuDevice()):
        lines = own.zeros((len(explainer.columns), len(rows)), np.float64)
        scratch, loaded = (
            own.empty(150 * 15 * SHAP_SCRATCH_BYTES, np.uint8),
            own.forest_kernels.load(forest, explainer.tables),
        )
        for some, cells in zip((range(1), range(1, 2), range(2, trees)), layouts(own, rows), strict=True):
            for part in (slice(200), slice(200, None)):
                own.forest_kernels.explain(loaded, cells[part], some, lines[:, part], scratch)
        found.append(own.get(lines))
    np.testing.assert_array_equal(*found)
    expected = lightgbm.Booster(model_str=model_text(kind)).predict(rows, pred_contrib=True)[:, explainer.columns]
    np.testing.assert_allclose(found[0].T + explainer.expected, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("first_row", "rows"), [(0, 3003), (5, 1), (1000, 2), (1203, 1500)])
def test_stored_columns_are_unpacked(device, first_row, rows):
    random, widths, block_rows = np.random.default_rng(0), [1, 2, 4, 8, 16, 5, 5, 5], 1001
    bins = np.array([random.integers(1 << bits, size=3 * block_rows) for bits in widths], np.uint16)
    bins[5:][random.random(bins[5:].shape) < 0.6], bins[6] = 3, 3
    columns, chunks = np.zeros((3, len(widths)), STORED_COLUMN), bytearray(1)
    columns["bits"], columns["entries"], columns["omitted_bin"], columns["feature"][:, 5:] = widths, -1, 3, [0, 1, 2047]
    for block, own in enumerate(np.split(bins, 3, axis=1)):
        for feature, bits in enumerate(widths[:5]):
            columns["offset"][block, feature] = len(chunks)
            chunks += np.packbits(own[feature, :, None] >> np.arange(bits) & 1, bitorder="little").tobytes()
        features, places = np.nonzero(own[5:] != 3)
        columns["offset"][block, 5:], columns["entries"][block, 5:] = len(chunks), len(places)
        entries = (np.array([0, 1, 2047])[features] << 16 | places) << 5 | own[5:][features, places]
        chunks += entries.astype("<u4").tobytes()
    found, data = device.empty((len(widths), rows), np.uint16), device.put(np.frombuffer(chunks, np.uint8))
    device.forest_kernels.unpack_columns(data, device.put(columns), block_rows, first_row, found)
    np.testing.assert_array_equal(device.get(found), bins[:, first_row : first_row + rows])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_entries_are_spread_and_repeats_add_up(device, dtype):
    random, rows, width = np.random.default_rng(0), 700, 9
    starts = np.append(0, np.cumsum(random.integers(6, size=rows)))
    columns, values = random.integers(-1, width, starts[-1], np.int32), random.integers(1, 99, starts[-1]).astype(dtype)
    fill, found = np.array([np.nan, *range(width - 1)], dtype), device.empty((width, rows), dtype)
    entries = RowEntries(*map(device.put, (starts, columns, values)))
    device.forest_kernels.spread_entries(entries, device.put(fill), found)
    sums = scipy.sparse.csr_matrix((values, columns + 1, starts), (rows, width + 1)).toarray()[:, 1:]
    np.testing.assert_array_equal(device.get(found).T, np.where(sums > 0, sums, fill))
