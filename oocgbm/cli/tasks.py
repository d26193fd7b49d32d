"""`oocgbm config=FILE`: runs LightGBM's `task` with the subcommand that does the same work."""

import os

from oocgbm.cli import predict, train
from oocgbm.cli.arguments import Arguments, check_inputs
from oocgbm.cli.saved_stores import SUFFIX, saved_stores
from oocgbm.columns.roles import expect_header
from oocgbm.params import Params
from oocgbm.runtime.progress import log


def run(params: Params) -> None:
    assert params.data is not None
    data = params.data
    # LightGBM does not detect a header, so a config that does not mention one means that there is none.
    if "header" not in params.given and expect_header(params) is None:
        params = params.updated({"header": False})
    if params.task == "predict":
        assert params.input_model is not None
        predict.run(Arguments([params.input_model, data], params.output_result, params))
        return
    if params.task == "refit":
        train.refit_file(_or_its_store(data), params)
        return
    if data in params.valid:
        others = [path for path in params.valid if path != data]
        params = params.updated({"valid": others, "is_provide_training_metric": True})
    data = _or_its_store(data)
    params = params.updated({"valid": [_or_its_store(path) for path in params.valid]})
    if params.task == "save_binary":
        check_inputs(data, *params.valid)
        saved_stores(data, params)
        return
    if params.early_stopping_round > 0 and not ((params.valid or params.valid_rows) and params.metric):
        log.warning("early_stopping_round=%d has no effect without valid and a metric", params.early_stopping_round)
        params = params.updated({"early_stopping_round": 0})
    train.run(Arguments([data], params.output_model, params), cuts_only_if_stopped=True)


def _or_its_store(path: str) -> str:
    """Return `path`, unless that file is gone and `path` + ".bin", the store that `save_binary` made of it, exists."""
    return path + SUFFIX if not os.path.lexists(path) and os.path.exists(path + SUFFIX) else path
