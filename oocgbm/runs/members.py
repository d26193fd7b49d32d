"""Turns a list of parameters, with their `labels` and `grid`, into the *members* of a run of many models."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.many_labels import label_names, open_for_all
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import PARAMETERS, Params, Role
from oocgbm.params.declaration import as_text
from oocgbm.params.kinds import BY_NAME
from oocgbm.params.spellings import overridden, without
from oocgbm.params.table import MANY_MODELS
from oocgbm.runs.grid_file import read_grid
from oocgbm.runs.setup import prepare_params
from oocgbm.runtime import progress

_ROLES_OF_THE_RUN = (Role.LONG_RUNS, Role.TEXT, Role.COLUMNS, Role.BINNING, Role.STORE, Role.RATES, Role.MACHINE)
_OWN_COLUMNS = (
    *("label_column", "weight_column", "init_score_column", "event_column", "missing_label"),
    *("ignore_column", "use_columns"),
)
_OF_THE_RUN = (
    *(name for name, own in PARAMETERS.items() if own.role in _ROLES_OF_THE_RUN and name not in _OWN_COLUMNS),
    *("valid", "report"),
)
_NOT_SHOWN = ("label_column", "missing_label", *MANY_MODELS)
# Windows keeps these names for its devices.
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_MOST_NAME_BYTES = 120

ParamsList = Sequence[Mapping[str, Any] | Params] | Mapping[str, Any] | Params


class Member(NamedTuple):
    """One model of `train_many`, or one cross-validation of `cv_many`."""

    name: str
    """A name that no other member has, and that is safe as a file's."""
    label: str
    settings: dict[str, str]
    """The member's values of the other parameters in which the members differ."""
    given: Mapping[str, Any]
    entry: int
    """The index of its dictionary in the user's list."""


class _Entry(NamedTuple):
    number: int
    given: Mapping[str, Any]
    params: Params


class Members:
    """Checks the parameters at once, and lists the members when the data is open."""

    def __init__(self, params_list: ParamsList, train_set: Dataset, rounds: int) -> None:
        listed = [params_list] if isinstance(params_list, Mapping | Params) else list(params_list)
        if not listed:
            raise ParameterError("params_list is empty: give a dictionary of parameters for each model")
        if not isinstance(train_set, Dataset):
            raise TypeError(f"train_set must be an oocgbm.Dataset, not {type(train_set).__name__}")
        self.entries, self.train_set, self.rounds, self._entries = len(listed), train_set, rounds, list[_Entry]()
        for number, given in enumerate(listed):
            given = given.settings if isinstance(given, Params) else given
            with blaming(f"params_list[{number}]" if len(listed) > 1 else ""):
                self._entries += _combinations(number, given, train_set, rounds)
        first, *others = (entry.params for entry in self._entries)
        for name, other in ((name, other) for other in others for name in _OF_THE_RUN):
            # `seed` sets data_random_seed too, which matters only to the one binning.
            if name in first.given | other.given and getattr(first, name) != getattr(other, name):
                raise ParameterError(f"{name} belongs to the whole run, so every model must have the same value of it")
        common = without(first.settings, *_differing([first, *others]))
        names = (*_OF_THE_RUN, *_OWN_COLUMNS, "seed", "grid")
        self.shared = Params.parse({name: common[name] for name in names if name in common})
        """The parameters of the whole run, and those for reading the data that all the members have in common."""

    def open(self, validation: Sequence[Dataset]) -> list[Member]:
        """Open or bin the training data and the `validation` sets, and return the members, label by label."""
        open_for_all(self.train_set, validation, self.shared, [entry.params for entry in self._entries])
        labels = {entry.params.labels: entry.params for entry in self._entries if entry.params.labels}
        names = {text: label_names(self.train_set, params) for text, params in labels.items()}
        placed = [
            (entry.number, place, _with_label(entry, label))
            for entry in self._entries
            for place, label in enumerate(names.get(entry.params.labels, [None]))
        ]
        entries = [entry for *_, entry in sorted(placed, key=lambda own: own[:2])]
        differing = [name for name in _differing([entry.params for entry in entries]) if name not in _NOT_SHOWN]
        own_labels = [entry.params.label_column.removeprefix(BY_NAME) for entry in entries]
        shows_label, is_enough = bool(labels) or len(set(own_labels)) > 1, len(set(own_labels)) == len(entries)
        members, taken = [], set[str]()
        for entry, label in zip(entries, own_labels, strict=True):
            settings = {name: _shown(getattr(entry.params, name)) for name in differing}
            words = [label] * shows_label
            if not (shows_label and is_enough):
                words += [f"{name}={text}" for name, text in settings.items() if name in entry.params.given]
            name = _new_name(",".join(filter(None, words)), taken)
            members.append(Member(name, label, settings, without(entry.given, *MANY_MODELS, "report"), entry.number))
        return members


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Begin the log's lines, and the message of any `InputError`, with `subject`, unless that is empty."""
    try:
        with progress.about(subject):
            yield
    except InputError as error:
        error.args = (f"{subject}: {error}",) if subject else error.args
        raise


def _combinations(number: int, given: Mapping[str, Any], train_set: Dataset, rounds: int) -> Iterator[_Entry]:
    if not isinstance(given, Mapping):
        raise TypeError(f"params_list must hold dictionaries, not {type(given).__name__}")
    # The other parameters may be complete only with the grid's, as `num_class` is with its objective.
    access = Params.parse({name: given.get(name) for name in ("grid", "storage_options")})
    for settings in read_grid(access.grid, access) if access.grid else [{}]:
        with blaming(f"grid={access.grid}" if settings else ""):
            own = overridden(given, settings)
            if {"labels", "label_column"} <= Params.parse(own, strict=bool(settings)).given:
                raise ParameterError("labels and label both say what to learn: give one of them")
            params = prepare_params(own, train_set, rounds)
        yield _Entry(number, own, params)


def _with_label(entry: _Entry, label: str | None) -> _Entry:
    """Return `entry` with `label`, if given, as its own. Rows that lack a kept label are then skipped by default."""
    changes = {} if label is None else {"label_column": BY_NAME + label}
    changes |= {} if "missing_label" in entry.params.given else {"missing_label": "skip"}
    return _Entry(entry.number, overridden(entry.given, changes), entry.params.updated(changes))


def _differing(all_params: Sequence[Params]) -> list[str]:
    given = dict.fromkeys(name for params in all_params for name in params.settings)
    return [name for name in given if any(getattr(own, name) != getattr(all_params[0], name) for own in all_params)]


def _shown(value: Any) -> str:
    return (
        "" if value is None else str(value).lower() if isinstance(value, bool) else as_text(value).removeprefix(BY_NAME)
    )


def _new_name(text: str, taken: set[str]) -> str:
    """Return `text` as a file's name that no file system confuses with those `taken`, and add it to them."""
    stem = re.sub(r"[^\w.,=+-]", "_", text).lstrip(".,=+-").encode()[:_MOST_NAME_BYTES].decode(errors="ignore")
    name = stem = f"_{stem}" if _RESERVED.fullmatch(stem) else stem or "model"
    copies = 1
    while name.casefold() in taken:
        name = f"{stem}_{(copies := copies + 1)}"
    taken.add(name.casefold())
    return name
