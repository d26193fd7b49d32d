"""`oocgbm train`."""

from oocgbm.callbacks import log_evaluation
from oocgbm.cli.arguments import Arguments
from oocgbm.cli.long_run import check_finished, stoppable
from oocgbm.cli.paths import check_paths, row_files
from oocgbm.dataset import Dataset
from oocgbm.files import check_writable
from oocgbm.inspection.report_file import keep_report
from oocgbm.locations import locate
from oocgbm.progress import log
from oocgbm.training import train


def run(arguments: Arguments) -> None:
    (data,), params = arguments.inputs, arguments.params
    outputs = [params.report, params.checkpoint_dir]
    check_paths([data, *params.valid, params.reference, *row_files(params)], [*outputs, arguments.output])
    # A model may be continued in place, but then the same command could not resume.
    check_paths([params.input_model], [*outputs, arguments.output if params.checkpoint_dir else None])
    check_writable(locate(arguments.output, params))

    train_set = Dataset(data)
    with stoppable(params) as scope:
        booster = train(
            params,
            train_set,
            params.num_iterations,
            [train_set.create_valid(path) for path in params.valid],
            [f"valid_{number + 1}" for number in range(len(params.valid))],
            callbacks=[log_evaluation(params.metric_freq)] if params.verbosity > 0 else [],
        )
        with scope.shielded():
            booster.save_model(arguments.output)
            keep_report(booster, arguments.output, params)
        rounds = booster.best_iteration if booster.best_iteration > 0 else booster.current_iteration()
        log.info("Wrote %d rounds to %s", rounds, arguments.output)
    check_finished(booster.report)
