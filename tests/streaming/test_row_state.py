"""A flipped bit in the row state is found and healed, by `train` and by `Booster.update`. A full disk is an error."""

import contextlib
import copy
import errno
import functools
import pickle
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oocgbm
from long_runs import before_round, flip_bit, once, replace_kernel
from oocgbm.params import Params
from oocgbm.runtime.devices import check_device
from oocgbm.streaming.plan import Tier
from oocgbm.streaming.row_state import RowArray
from store_samples import Sample
from training_samples import QUIET, least_budgets, sparse_signal, trees_of

X, Y = sparse_signal(3000, 70, seed=0)
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, len(Y))
PARAMS = QUIET | {"objective": "binary", "num_leaves": 4, "look_ahead": False, "max_bin": 31, "chunk_rows": 1024}
TALL_BLOCKS = {"chunk_rows": 16384}
TWO_TREES = {"objective": "multiclass", "num_class": 2}
ROUNDS = 6
LOWEST_BIT, EXPONENT_BIT, SIGN_BIT = (0, 1), (7, 0x40), (7, 0x80)


@pytest.fixture(scope="module")
def data():
    return oocgbm.Dataset(X, Y, weight=WEIGHTS, params=PARAMS).construct()


@pytest.fixture(scope="module")
def tall():
    """Its row state does not fit the least budget of a GPU."""
    return oocgbm.Dataset(*sparse_signal(300_000, 12, seed=0), params=PARAMS | TALL_BLOCKS)


@pytest.fixture
def params(paging_device):
    return PARAMS | {"device_type": paging_device}


@pytest.fixture
def arrays(monkeypatch):
    """By name, the arrays of row state in the order that they are made."""
    made, create = {}, RowArray.__init__

    def noting(array, name, *others):
        made.setdefault(name, []).append(array)
        create(array, name, *others)

    monkeypatch.setattr(RowArray, "__init__", noting)
    return made


def flip(array, bit=LOWEST_BIT):
    """In the value at byte 80 of the first span, which must be on the device or in RAM."""
    byte, mask = bit
    array._device.synchronize()
    flip_bit(array._device, array._on_device if array.is_resident(0) else array._on_host, 80 + byte, mask)


@functools.cache
def undisturbed(data, rounds=ROUNDS, **settings):
    booster = oocgbm.train(PARAMS | settings | {"device_type": "cpu"}, data, rounds)
    assert booster.report["healed"] == []
    return trees_of(booster)


def assert_healed(booster, expected, name):
    assert trees_of(booster) == expected
    (fault,) = booster.report["healed"]
    assert f"the rows' {name} have changed in memory" in fault


@pytest.mark.parametrize(
    ("name", "bit"),
    [
        ("scores", LOWEST_BIT),
        ("gradients", LOWEST_BIT),
        ("gradients", EXPONENT_BIT),
        ("labels", EXPONENT_BIT),
        ("weights", SIGN_BIT),
    ],
)
def test_a_flip_between_rounds(data, params, arrays, name, bit):
    booster = oocgbm.train(params, data, ROUNDS, callbacks=[before_round(3, once(lambda: flip(arrays[name][0], bit)))])
    assert_healed(booster, undisturbed(data), name)


@pytest.mark.parametrize(
    ("kernel", "name", "is_before", "settings"),
    [
        ("compute_gradients", "gradients", False, {}),
        ("compute_gradients", "gradients", False, TWO_TREES),
        ("compute_gradients", "scores", True, {}),
        ("list_rows", "gradients", True, {}),
        ("sum_leaves", "gradients", True, TWO_TREES),
        ("add_leaf_values", "scores", True, TWO_TREES),
        ("add_leaf_values", "nodes", True, {}),
    ],
)
def test_a_flip_within_a_round(data, params, arrays, monkeypatch, kernel, name, is_before, settings):
    kernels, damage = check_device(Params.parse(params)).kernels, once(lambda: flip(arrays[name][0]))
    launch = getattr(kernels, kernel)

    def damaging(*arguments):
        if not is_before:
            launch(*arguments)
        damage()
        if is_before:
            launch(*arguments)

    start = before_round(3, lambda: replace_kernel(monkeypatch, kernels, kernel, damaging))
    booster = oocgbm.train(params | settings, data, ROUNDS, callbacks=[start])
    assert_healed(booster, undisturbed(data, **settings), name)


@pytest.mark.parametrize("name", ["scores", "gradients"])
@pytest.mark.parametrize(
    "settings",
    [
        {"look_ahead": True},
        {"working_set_features": 16, "working_set_refresh": 2},
        {"working_set_rows": 0.5, "working_set_refresh": 2},
        {"data_sample_strategy": "goss", "learning_rate": 0.6},
        {"boosting": "rf", "bagging_fraction": 0.5, "bagging_freq": 1},
        {"objective": "l1"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_flip_in_each_mode(data, params, arrays, settings, name):
    damage = before_round(3, once(lambda: flip(arrays[name][-1])))
    assert_healed(
        oocgbm.train(params | settings, data, ROUNDS, callbacks=[damage]), undisturbed(data, **settings), name
    )


def test_a_flip_in_validation_scores_leaves_the_metrics_right(data, params, arrays):
    def run(*callbacks):
        return oocgbm.train(params, data, ROUNDS, [data.create_valid(X[:500], Y[:500])], callbacks=list(callbacks))

    booster = run(before_round(3, once(lambda: flip(arrays["scores"][1], SIGN_BIT))))
    assert_healed(booster, undisturbed(data), "scores")
    assert booster.report["metrics"] == run().report["metrics"]


@pytest.mark.parametrize("paging_device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", ["scores", "gradients", "labels"])
def test_row_state_that_is_damaged_on_its_way_to_the_gpu(tall, params, arrays, monkeypatch, name):
    params |= TALL_BLOCKS
    params |= {"gpu_memory": least_budgets(params, tall)["gpu_memory"]}
    device = check_device(Params.parse(params))
    upload, damage = device.upload, once(lambda target: flip_bit(device, target, 7, 0x80))

    def damaging(target, source):
        upload(target, source)
        if np.may_share_memory(source, arrays[name][-1]._on_host):
            damage(target)

    def start():
        assert Tier.HOST in arrays[name][-1]._tiers
        monkeypatch.setitem(vars(device), "upload", damaging)

    booster = oocgbm.train(params, tall, 2, callbacks=[before_round(2, start)])
    assert_healed(booster, undisturbed(tall, 2, **TALL_BLOCKS), name)


@pytest.mark.parametrize("paging_device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        ("list_rows", "gradients"),
        ("sum_leaves", "gradients"),
        ("add_leaf_values", "scores"),
        ("compute_gradients", "labels"),
    ],
)
def test_paged_row_state_that_is_damaged_just_before_its_use(tall, params, arrays, monkeypatch, kernel, name):
    params |= TALL_BLOCKS
    params |= {"gpu_memory": least_budgets(params, tall)["gpu_memory"]}
    device = check_device(Params.parse(params))
    launch, damage = getattr(device.kernels, kernel), once(lambda: flip_bit(device, arrays[name][-1]._working, 80))

    def damaging(*arguments):
        if arrays[name][-1]._in_working:
            damage()
        launch(*arguments)

    def start():
        arrays[name][-1]._empty_working()
        replace_kernel(monkeypatch, device.kernels, kernel, damaging)

    booster = oocgbm.train(params, tall, 2, callbacks=[before_round(2, start)])
    assert_healed(booster, undisturbed(tall, 2, **TALL_BLOCKS), name)


def test_a_score_that_looks_like_bad_input_is_healed(data, params, arrays):
    def damage():
        flip_bit(arrays["scores"][0]._device, arrays["scores"][0]._on_device, 87, 0x40)
        assert abs(arrays["scores"][0]._device.get(arrays["scores"][0].load(0))[0, 10]) > 1e300

    booster = oocgbm.train(params | {"objective": "l2"}, data, ROUNDS, callbacks=[before_round(3, once(damage))])
    assert_healed(booster, undisturbed(data, objective="l2"), "scores")


@pytest.mark.parametrize("catches", [False, True])
def test_a_callback_never_saves_unsound_rounds(data, params, arrays, tmp_path, catches):
    saved = []

    def save(env):
        try:
            env.model.save_model(tmp_path / "model.txt")
        except oocgbm.DeviceError:
            if not catches:
                raise
        else:
            saved.append(trees_of(oocgbm.Booster(model_file=tmp_path / "model.txt")))

    damage = before_round(3, once(lambda: flip(arrays["gradients"][0], SIGN_BIT)))
    assert_healed(oocgbm.train(params, data, 3, callbacks=[damage, save]), undisturbed(data, 3), "gradients")
    assert saved == [undisturbed(data, rounds) for rounds in (1, 2, 1, 2, 3)]


RATES = [0.3, 0.1, 0.5, 0.2]
USES = {
    "free_dataset": lambda booster: booster.free_dataset(),
    "text": lambda booster: oocgbm.Booster(model_str=booster.model_to_string()),
    "pickle": lambda booster: pickle.loads(pickle.dumps(booster)),
    "copy": copy.copy,
    "predict": lambda booster: (booster.predict(X[:1]), booster)[1],
    "rollback": lambda booster: (booster.update(), booster.rollback_one_iter())[1],
}


def stepped(params, data, damage=lambda: None, objective=lambda index: None):
    booster = oocgbm.Booster(params, data)
    for index, rate in enumerate(RATES):
        booster.reset_parameter({"learning_rate": rate}).update(fobj=objective(index))
        if index == 1:
            damage()
    return booster


@pytest.mark.parametrize(("use", "place"), [*((use, "scores") for use in USES), ("text", "bins")])
def test_update_heals_before_the_model_is_used(data, params, arrays, use, place):
    def damage():
        if place == "scores":
            flip(arrays["scores"][0], SIGN_BIT)
        else:
            flip_bit(data._cache.device, next(iter(data._cache.pages.buffers.values())))

    booster = stepped(params, data, damage)
    used = USES[use](booster)
    assert len(booster.report["healed"]) == 1
    schedule = [oocgbm.reset_parameter(learning_rate=RATES)]
    assert trees_of(used) == trees_of(oocgbm.train(PARAMS | {"device_type": "cpu"}, data, 4, callbacks=schedule))


def test_update_heals_rounds_of_the_users_objective(data, params, arrays):
    def objective(index):
        return lambda scores, _: ((scores - Y) * (1 + index), np.ones(len(Y)))

    booster = stepped(params, data, lambda: flip(arrays["scores"][0], SIGN_BIT), objective)
    assert_healed(booster, trees_of(stepped(params, data, objective=objective)), "scores")


def test_update_takes_back_rounds_whose_objective_cannot_be_repeated(data, params, arrays):
    factor = [0]

    def objective(index):
        factor[0] = 1 + index
        return lambda scores, _: ((scores - Y) * factor[0], np.ones(len(Y)))

    booster = stepped(params, data, lambda: flip(arrays["scores"][0]), objective)
    with pytest.raises(oocgbm.DeviceError, match=r"(?s)fobj gives other gradients.*back at its 0 rounds"):
        booster.model_to_string()
    assert booster.num_trees() == 0


def test_update_gives_up_on_a_lasting_fault_and_can_go_on(data, params, arrays, monkeypatch):
    booster, verify = oocgbm.train(params, data, 2, keep_training_booster=True), RowArray.verify
    booster.update()
    with monkeypatch.context() as patches:
        patches.setattr(RowArray, "verify", lambda array: flip(array) or verify(array))
        with pytest.raises(oocgbm.DeviceError, match=r"(?s)suspect the hardware.*back at its 2 rounds"):
            booster.free_dataset()
    booster.update()
    assert trees_of(booster.free_dataset()) == undisturbed(data, 3)


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("interruption", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_in_a_kernel_loses_no_round_of_update(data, params, monkeypatch, interruption, goes_on):
    booster, kernels = oocgbm.Booster(params, data), check_device(Params.parse(params)).kernels
    launch = kernels.add_leaf_values

    def interrupted(nodes, values, scores, node_sums, score_sums):
        launch(nodes, values, scores, node_sums, score_sums.copy())
        raise interruption

    for _ in range(3):
        booster.update()
    with monkeypatch.context() as patches:
        patches.setitem(vars(kernels), "add_leaf_values", interrupted)
        with pytest.raises(interruption):
            booster.update()
    assert booster.num_trees() == 3
    if goes_on:
        booster.update()
    assert trees_of(booster) == undisturbed(data, 3 + goes_on)
    assert booster.report["healed"] == []


def test_update_waits_for_the_check_of_another_thread(data, params, monkeypatch):
    booster, verify, is_checking, rounds_seen = oocgbm.Booster(params, data), RowArray.verify, threading.Event(), []
    booster.update()

    def slow(array):
        if not is_checking.is_set():
            is_checking.set()
            threading.Event().wait(0.2)
            rounds_seen.append(booster.current_iteration())
        verify(array)

    monkeypatch.setattr(RowArray, "verify", slow)
    with ThreadPoolExecutor(1) as pool:
        predicting = pool.submit(booster.predict, X[:1])
        assert is_checking.wait(30)
        booster.update()
        predicting.result()
    assert (rounds_seen, trees_of(booster), booster.report["healed"]) == ([1], undisturbed(data, 2), [])


def test_update_keeps_the_gradients_of_few_rounds(data, params):
    booster, given = oocgbm.Booster(params, data), []

    def step(gradients):
        given.append(weakref.ref(gradients))
        booster.update(fobj=lambda *_: (gradients, np.ones(len(Y))))

    for _ in range(30):
        step(0.5 - Y)
    assert booster.num_trees() == 30
    assert sum(reference() is not None for reference in given) <= 8


@contextlib.contextmanager
def files_limited_to(size):
    """Writes beyond `size` fail, as they do on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_no_room_for_spilled_row_state_names_the_scratch_folder(tmp_path, paging_device):
    Sample.random(400_000, [16, 16]).write(tmp_path / "store", chunk_rows=8192)
    (scratch := tmp_path / "scratch").mkdir()
    data = oocgbm.Dataset(tmp_path / "store")
    params = QUIET | {"device_type": paging_device, "scratch_dir": str(scratch), "num_leaves": 2}
    params |= least_budgets(params, data)
    message = re.escape(f"row state in scratch_dir={scratch}")
    with pytest.raises(OSError, match=message) as failure, files_limited_to(4_000_000):
        oocgbm.train(params, data, 1)
    assert failure.value.errno == errno.EFBIG
    assert not list(scratch.iterdir())
    assert oocgbm.train(params, data, 1).num_trees() == 1
