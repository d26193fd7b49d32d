"""`train_many` and `cv_many`, whose models share each scan of the store, and still equal those trained alone."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from numpy.typing import ArrayLike

from oocgbm.booster import Booster
from oocgbm.callback import Callback, copy_for_one_of_many
from oocgbm.cross_validation import CvCall, FoldChoice
from oocgbm.dask_cluster.connection import with_a_worker_for_each_gpu
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.many_labels import own_views
from oocgbm.errors import ParameterError
from oocgbm.files.origins import origins_of_files
from oocgbm.init_model import InputModel, with_input_model
from oocgbm.params import Params
from oocgbm.runs.audience import Outcome
from oocgbm.runs.loop import write_run_report
from oocgbm.runs.many_runs import Call, run_in_turns, specify_all
from oocgbm.runs.members import Member, Members, ParamsList, blaming
from oocgbm.runs.opening import long_run
from oocgbm.runs.trial import Trial
from oocgbm.runs.user_functions import UserMetrics
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm.training import TrainCall, name_sets

OwnCall = TypeVar("OwnCall", bound=Call)
Callbacks = Sequence[Callback] | Sequence[Sequence[Callback]] | None


class ManyResults(NamedTuple):
    """What a run of many models gives: a result and an outcome for each member, and the report of the whole run."""

    results: list[Any]
    outcomes: list[Outcome]
    report: dict[str, Any]


def train_many(
    params_list: ParamsList,
    train_set: Dataset,
    num_boost_round: int = 100,
    valid_sets: Sequence[Dataset] | Dataset | None = None,
    valid_names: Sequence[str] | str | None = None,
    feval: UserMetrics = None,
    init_model: InputModel | None = None,
    callbacks: Callbacks = None,
    *,
    client: Any = None,
) -> list[Booster]:
    """Train a model for each dictionary of `params_list`, as `train` would, but in shared scans of the data.

    Each may have its own `label`, `weight`, `rows`, objective, tree parameters, rounds and early stop. One with
    `labels` or `grid` stands for several models. A row with no value for a label is left out of that model only.
    `callbacks` is one list for every model, or has a list for each dictionary.

    A model that fails in training keeps its rounds so far, and its `report["failure"]` says why. The others go on.
    """
    members, named = Members(params_list, train_set, num_boost_round), name_sets(train_set, valid_sets, valid_names)
    done = train_members(members, named, feval, init_model, callbacks, client)
    _warn_of_failures(done.report)
    return done.results


def cv_many(
    params_list: ParamsList,
    train_set: Dataset,
    num_boost_round: int = 100,
    folds: Any = None,
    nfold: int = 5,
    stratified: bool = True,
    shuffle: bool = True,
    feval: UserMetrics = None,
    init_model: InputModel | None = None,
    seed: int = 0,
    callbacks: Callbacks = None,
    eval_train_metric: bool = False,
    *,
    groups: ArrayLike | None = None,
    client: Any = None,
) -> list[dict[str, Any]]:
    """Cross-validate each dictionary of `params_list`, which is as for `train_many`. All the folds share their scans.

    Each result is that of `cv` with `return_cvbooster=True`.
    """
    choice = FoldChoice(list(folds) if isinstance(folds, Iterator) else folds, nfold, stratified, shuffle, seed, groups)
    members = Members(params_list, train_set, num_boost_round)
    done = cross_validate_members(members, choice, feval, init_model, callbacks, eval_train_metric, client)
    _warn_of_failures(done.report)
    return done.results


def train_members(
    members: Members,
    named_sets: Mapping[str, Dataset],
    feval: UserMetrics = None,
    init_model: InputModel | None = None,
    callbacks: Callbacks = None,
    client: Any = None,
    check: Callable[[Sequence[Member]], None] = lambda members: None,
) -> ManyResults:
    """Do the work of `train_many`. `check` is shown the members before any is trained."""
    new_call = functools.partial(_train_call, members, named_sets, feval)
    calls, outcomes, report = _run(members, list(named_sets.values()), new_call, init_model, callbacks, client, check)
    return ManyResults(list(map(TrainCall.finish, calls, outcomes)), outcomes, report)


def cross_validate_members(
    members: Members,
    choice: FoldChoice,
    feval: UserMetrics = None,
    init_model: InputModel | None = None,
    callbacks: Callbacks = None,
    evaluates_training: bool = False,
    client: Any = None,
) -> ManyResults:
    """Do the work of `cv_many`."""

    def new_call(member: Member, own: Sequence[Callback]) -> CvCall:
        (data,) = own_views([members.train_set]).values()
        return CvCall(member.given, data, members.rounds, choice, None, feval, own, evaluates_training)

    calls, outcomes, report = _run(members, [], new_call, init_model, callbacks, client, _check_own_files)
    results = [call.finish(outcome, True, client) for call, outcome in zip(calls, outcomes, strict=True)]
    return ManyResults(results, outcomes, report)


def trials_to_plan(members: Members, named_sets: Mapping[str, Dataset]) -> list[Trial]:
    """Return the trials that `train_members` would train, after the same checks."""
    listed = members.open(list(named_sets.values()))
    calls = _calls(listed, functools.partial(_train_call, members, named_sets, None), [()] * members.entries)
    return specify_all(listed, calls, members.shared, Stopwatch())


def _run(
    members: Members,
    others: Sequence[Dataset],
    new_call: Callable[[Member, Sequence[Callback]], OwnCall],
    init_model: InputModel | None,
    callbacks: Callbacks,
    client: Any,
    check: Callable[[Sequence[Member]], None],
) -> tuple[list[OwnCall], list[Outcome], dict[str, Any]]:
    by_entry, params = _by_entry(callbacks, members.entries), with_a_worker_for_each_gpu(members.shared, client)
    datasets = [members.train_set, *others]
    with with_input_model(params, init_model) as params, long_run(params, client, datasets) as clock:
        with clock.timing("binning"):
            check(listed := members.open(others))
        calls = _calls(listed, new_call, by_entry)
        trials = specify_all(listed, calls, params, clock)
        outcomes, report = run_in_turns(listed, calls, trials, clock)
        origins = functools.reduce(operator.or_, (trial.origins for trial in trials), origins_of_files(params.grid))
        write_run_report(report, params, origins)
    return calls, outcomes, report


def _calls(
    listed: Sequence[Member],
    new_call: Callable[[Member, Sequence[Callback]], OwnCall],
    callbacks: Sequence[Sequence[Callback]],
) -> list[OwnCall]:
    calls, recorded = [], set[int]()
    for member in listed:
        with blaming(member.name):
            calls.append(new_call(member, [copy_for_one_of_many(own, recorded) for own in callbacks[member.entry]]))
    return calls


def _train_call(
    members: Members, named_sets: Mapping[str, Dataset], feval: UserMetrics, member: Member, own: Sequence[Callback]
) -> TrainCall:
    views = own_views([members.train_set, *named_sets.values()])
    named = {name: views[data] for name, data in named_sets.items()}
    return TrainCall(member.given, views[members.train_set], members.rounds, named, feval, own)


def _by_entry(callbacks: Callbacks, entries: int) -> Sequence[Sequence[Callback]]:
    if all(map(callable, listed := list(callbacks or ()))):
        return [cast(list[Callback], listed)] * entries
    if len(listed) != entries or any(map(callable, listed)):
        raise ParameterError(f"callbacks must be one list for all, or {entries} lists: one for each of params_list")
    return cast(list[Sequence[Callback]], listed)


def _check_own_files(members: Sequence[Member]) -> None:
    files = [path for member in members if (path := Params.parse(member.given).oof)]
    if len(set(files)) < len(files):
        raise ParameterError("oof names one model's file: give each model its own, in params_list or in the grid")


def _warn_of_failures(report: Mapping[str, Any]) -> None:
    # This is a Python warning too, because most scripts set verbosity=-1, which hides the log.
    for own in (own for own in report["models"] if own["failure"]):
        warnings.warn(f"the model {own['name']} failed after {own['rounds']} rounds: {own['failure']}", stacklevel=3)
