"""`oocgbm train`."""

from oocgbm.callbacks import log_evaluation
from oocgbm.cli.arguments import Arguments
from oocgbm.cli.paths import check_paths
from oocgbm.dataset import Dataset
from oocgbm.errors import ParameterError
from oocgbm.files import check_writable
from oocgbm.progress import log
from oocgbm.training import train


def run(arguments: Arguments) -> None:
    (data,), params = arguments.inputs, arguments.params
    check_paths([data, *params.valid, params.reference], [arguments.output, params.report])
    for output in filter(None, (arguments.output, params.report)):
        check_writable(output)
    if params.early_stopping_round > 0 and not (params.valid and params.metric):
        raise ParameterError(f"early_stopping_round={params.early_stopping_round} needs valid= and a metric")

    train_set = Dataset(data)
    booster = train(
        params,
        train_set,
        params.num_iterations,
        [train_set.create_valid(path) for path in params.valid],
        [f"valid_{number + 1}" for number in range(len(params.valid))],
        callbacks=[log_evaluation(params.metric_freq)] if params.verbosity > 0 else [],
    )
    booster.save_model(arguments.output)
    rounds = booster.best_iteration if booster.best_iteration > 0 else booster.current_iteration()
    log.info("Wrote %d rounds to %s", rounds, arguments.output)
