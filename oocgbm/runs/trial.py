"""A *trial* is one set of parameters in a run, with its models: one under `train`, and one for each fold under `cv`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.strategies import RoundEffect, take_round
from oocgbm.boosting.training_protocol import Probe, RoundTrees, Scores
from oocgbm.datasets.dataset import Dataset
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.origins import Origins
from oocgbm.model import Model, Tree
from oocgbm.params import PARAMETERS, Params, Role
from oocgbm.params.table import DART_PARAMETERS
from oocgbm.planning.design import WorkingSizes
from oocgbm.runs.checkpoint import Results
from oocgbm.runs.model_state import ModelState
from oocgbm.runs.setup import empty_models
from oocgbm.runs.user_functions import UserFunction
from oocgbm.runtime import progress
from oocgbm.trees.settings import TreeSettings

_FIXED = (
    *(*DART_PARAMETERS, "feature_contri", "forcedsplits_filename"),
    *(name for name, parameter in PARAMETERS.items() if parameter.role in (Role.OBJECTIVE, Role.BINNING)),
    *("boosting", "monotone_constraints", "interaction_constraints", "feature_pre_filter", "bagging_by_query"),
    "use_quantized_grad",
    "working_set_keep",
    *("working_set_features", "working_set_rows", "metric", "eval_at", "multi_error_top_k", "auc_mu_weights"),
)
# The models of a turn draw their working sets of rows together.
_OF_SHARED_ROWS = ("bagging_seed", "working_set_refresh")


def check_reset(original: Params, reset: Params, is_one_of_many: bool = False) -> None:
    """Raise if `reset` changes a parameter that must keep its `original` value throughout training."""
    shared = _OF_SHARED_ROWS if is_one_of_many and original.working_set_rows else ()
    for name in () if reset is original else (*_FIXED, *shared):
        if getattr(reset, name) != getattr(original, name):
            raise ParameterError(f"{name} cannot be reset during training")


def name_scores(names: Sequence[str], scores: Sequence[Scores]) -> Results:
    """Flatten the metric results of several data sets into (data set's name, metric, value, higher is better)."""
    return [(name, *score) for name, set_scores in zip(names, scores, strict=True) for score in set_scores]


class Evaluation(NamedTuple):
    """The rows that a trial evaluates after each round (`probes`), and the user's own objective and metrics."""

    dataset_of: Callable[[Probe], Any]
    """A function that returns the Dataset of a probe's rows, to pass to the user's objective or metric."""
    objective: UserFunction | None = None
    metrics: Sequence[UserFunction] = ()
    names: Sequence[str] = ()
    probes: Sequence[Probe] = ()
    results_of: Callable[[Sequence[str], Sequence[Scores]], Results] = name_scores
    """A function that combines the data sets' `names` and each probe's metric results into a round's results."""

    @classmethod
    def of_datasets(cls, datasets: Sequence[Any]) -> "Evaluation":
        """Return an evaluation of nothing, for one model whose `datasets` are its training and validation sets."""
        return cls(lambda probe: datasets[probe.validation])


class Trial:
    """Holds a trial's models as they grow. Its `spec` is that of a run with no other trial, and so are its probes."""

    def __init__(
        self, params: Params, spec: RunSpec, evaluation: Evaluation, datasets: Sequence[Dataset], origins: Origins
    ) -> None:
        self.params, self.spec, self.evaluation = params, spec, evaluation
        self.datasets, self.origins = datasets, origins
        self.name = ""
        """The trial's name in a run of many models. Only a trial with a name can fail without ending the run."""
        self.models: list[ModelState] = []
        self.has_ended = False
        self.error: Exception | None = None
        self.failure = ""

    def join(self, first_model: int, first_tree: int, sizes: WorkingSizes) -> None:
        """Make the models, which have the numbers from `first_model` and `first_tree` on in their session."""
        self._numbers = slice(first_model, first_model + len(self.spec.models))
        self._lines = slice(first_tree, first_tree + sum(len(model.trees) for model in self.spec.models))
        self.models = [ModelState(model, self.params, self.origins) for model in self._empty_models(sizes)]
        self.rewind()

    @property
    def rounds(self) -> int:
        """The number of rounds so far, including `input_model`'s. Under `cv`, that of the fold with the most."""
        return max(state.model.rounds for state in self.models)

    @property
    def can_go_on(self) -> bool:
        return not all(strategy.is_finished for strategy in self._strategies)

    @property
    def round_params(self) -> Params:
        """The parameters of the next round, as callbacks have left them."""
        params = self.models[0].params
        if any(state.params is not params and state.params != params for state in self.models):
            raise ParameterError("the folds share their parameters: call reset_parameter on the whole CVBooster")
        return params

    def fail(self, error: Exception) -> None:
        """End a trial of a run of many models. `failure` then has the cause in words."""
        self.has_ended, self.error = True, error
        self.failure = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        progress.log.warning("the model %s has failed, and any others go on: %s", self.name, self.failure)

    def set_params(self, params: Params) -> None:
        for state in self.models:
            state.params = params

    def rewind(self) -> None:
        """Reset the models to `input_model`'s trees, if any, and the first parameters."""
        self._strategies, self.has_ended = self.spec.new_strategies(), False
        self.set_params(self.params)
        for state in self.models:
            state.model.trees[:] = self.spec.input_trees
            state.reset_names.clear()

    def round_settings(self) -> list[TreeSettings]:
        """Return each model's settings for the next round."""
        check_reset(self.params, params := self.round_params, bool(self.name))
        if params is self.params:
            return [model.settings for model in self.spec.models]
        return [TreeSettings.from_params(params, self.spec.data.store.rows)] * len(self.models)

    def in_session(self, probe: Probe) -> Probe:
        return probe._replace(model=self._numbers.start + probe.model)

    def has_trees_in(self, trees: RoundTrees) -> bool:
        return all(tree is not None for tree in trees[self._lines])

    def take(self, trees: RoundTrees) -> list[RoundEffect]:
        """Return what its part of a session's round adds to each model. `extend` then adds that."""
        return take_round(self._strategies, cast(list[Tree], trees[self._lines]))

    def extend(self, effects: Sequence[RoundEffect]) -> None:
        for state, effect in zip(self.models, effects, strict=True):
            trees = state.model.trees
            for age, _, after in effect.dropped:
                first = len(trees) - age * len(after)
                trees[first : first + len(after)] = after
            trees.extend(effect.kept)

    def changed_parameters(self) -> dict[str, str]:
        if (params := self.models[0].params) is self.params:
            return {}
        return dict(sorted(params.for_model().items() - self.params.for_model().items()))

    def _empty_models(self, sizes: WorkingSizes) -> list[Model]:
        return empty_models(self.params, self.spec, sizes._replace(rows=sizes.rows and sizes.rows[self._numbers]))
