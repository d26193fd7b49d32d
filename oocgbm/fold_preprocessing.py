"""Calls the `fpreproc` of `cv` on each fold, and checks what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from oocgbm.datasets.dataset import Dataset
from oocgbm.errors import InputTypeError, ParameterError
from oocgbm.params import PARAMETERS, Params, Role
from oocgbm.params.declaration import as_text
from oocgbm.params.spellings import overridden, without
from oocgbm.runs.setup import prepare_params
from oocgbm.runs.user_functions import objective_in

Preprocessor = Callable[[Dataset, Dataset, dict[str, Any]], tuple[Dataset, Dataset, Mapping[str, Any]]]

# The run has one value of each of these, whatever `fpreproc` returns.
_OF_THE_RUN = (
    *(name for name, parameter in PARAMETERS.items() if parameter.role in (Role.LONG_RUNS, Role.MACHINE)),
    *("num_iterations", "input_model"),
)


class FoldInput(NamedTuple):
    """One fold's parameters and Datasets. `given` has the parameters as the user spelled them."""

    params: Params
    training: Dataset
    test: Dataset
    given: Mapping[str, Any]


def preprocess(
    function: Preprocessor, pairs: Sequence[tuple[Dataset, Dataset]], shown: Mapping[str, Any], params: Params
) -> list[FoldInput]:
    """Pass each fold's (training, test) `pairs` through `function`, with a copy of the run's parameters as `shown`."""
    folds = [_checked(function(*pair, dict(shown)), params) for pair in pairs]
    for number, fold in enumerate(folds):
        if (metrics := _metrics_of(fold.params)) != (first := _metrics_of(folds[0].params)):
            raise ParameterError(
                f"fpreproc gave fold 0 the metrics {as_text(first[0]) or 'none'} and fold {number} "
                f"{as_text(metrics[0]) or 'none'}, but the folds are averaged, so they need the same metric and eval_at"
            )
    return folds


def _metrics_of(params: Params) -> tuple[Any, ...]:
    return params.metric, params.eval_at


def _checked(result: Any, run: Params) -> FoldInput:
    match result:
        case [Dataset() as training, Dataset() as test, Mapping() as given]:
            pass
        case _:
            kinds = [type(each).__name__ for each in (result if isinstance(result, list | tuple) else [result])]
            raise InputTypeError(f"fpreproc must return (Dataset, Dataset, parameters), not ({', '.join(kinds)})")
    if objective_in(given):
        raise ParameterError("fpreproc cannot return an objective function: give it in the parameters of cv")
    kept = {name: value for name, value in run.settings.items() if name in _OF_THE_RUN}
    custom = {"objective": "custom"} if run.objective == "custom" else {}
    params = prepare_params(overridden(without(given, *_OF_THE_RUN), kept | custom), training, run.num_iterations)
    if params.objective == "custom" and not custom:
        raise ParameterError("fpreproc returned objective=custom, but the parameters of cv have no objective function")
    # The fold's Datasets hold only its own rows already.
    return FoldInput(Params.parse(without(params.settings, "rows")), training, test, given)
