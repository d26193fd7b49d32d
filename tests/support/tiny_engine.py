"""A started engine on a table small enough to work out by hand. Gradients are minus the labels, and hessians 1."""

import contextlib

import numpy as np

import oocgbm
from oocgbm.boosting.trainer import Trainer
from oocgbm.params import Params
from oocgbm.runs.setup import make_spec
from oocgbm.runtime.devices import choose_device
from oocgbm.runtime.resources import Resources
from oocgbm.streaming.tile_cache import TileCache

_SMALL = {"verbosity": -1, "min_data_in_leaf": 1, "min_data_in_bin": 1, "boost_from_average": False}


@contextlib.contextmanager
def started_trainer(spec, params):
    device = choose_device(params)
    trainer = Trainer(spec, Resources.from_params(params), [TileCache(spec.data.store, device)])
    with device.activate():
        trainer.plan(None)
        trainer.start([], {})
        yield trainer
        trainer.stop()


@contextlib.contextmanager
def scanner_and_batch(columns, labels, **settings):
    """The scanner of the plain mode, and the batch of the first round's one tree."""
    params = Params.parse(_SMALL | settings)
    data = oocgbm.Dataset(np.array(columns, float).T, np.array(labels, float))
    spec = make_spec(params, [data])
    with started_trainer(spec, params) as trainer:
        scanner = trainer._engine.mode.scanner
        yield scanner, trainer._batches([spec.models[0].settings], scanner.rows, [spec.usable_features])[0]


def nodes_of_rows(scanner):
    """The node that each row is in."""
    return (scanner.rows.device.get(scanner.rows.state["nodes"].load(0))[0] // 2).tolist()
