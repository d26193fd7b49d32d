"""`oocgbm cv`: cross-validates, and prints the mean and standard deviation of each metric."""

from oocgbm.callback import log_evaluation
from oocgbm.cli.arguments import Arguments, check_distinct, check_inputs
from oocgbm.cli.long_runs import check_finished, stoppable
from oocgbm.cli.many import cross_validate
from oocgbm.cross_validation import cv
from oocgbm.datasets.dataset import Dataset
from oocgbm.errors import ParameterError


def run(arguments: Arguments) -> None:
    (data,), params = arguments.inputs, arguments.params
    check_inputs(data, params.reference, params.input_model, params.fold_file, params.group_file)
    check_distinct(params.oof, params.report, params.checkpoint_dir)
    if not (params.metric or params.oof or params.grid):
        raise ParameterError("metric=None leaves cv nothing to measure")
    if params.labels or params.grid:
        cross_validate(data, params)
        return
    with stoppable(params):
        results = cv(
            params,
            Dataset(data),
            params.num_iterations,
            seed=params.seed or 0,
            callbacks=[log_evaluation(params.metric_freq)] if params.verbosity > 0 else [],
            return_cvbooster=True,
        )
        model = results.pop("cvbooster")
        if rounds := max(map(len, results.values()), default=0):
            print(f"Mean +/- standard deviation over {len(model.boosters)} folds, at round {rounds}:")
        for name in (key.removesuffix("-mean") for key in results if key.endswith("-mean")):
            print(f"{name}: {results[f'{name}-mean'][-1]:g} +/- {results[f'{name}-stdv'][-1]:g}")
    check_finished(model.report)
