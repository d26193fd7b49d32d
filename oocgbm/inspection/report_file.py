"""Saves a run's JSON report beside its model, and reads it back. A hash of the trees in it identifies the model."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from oocgbm.booster import Booster, state_of
from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.files.output import write_report
from oocgbm.model import Model
from oocgbm.params import Params
from oocgbm.runtime.progress import log
from oocgbm_storage import Names, StoreError
from oocgbm_storage.locations import Location
from oocgbm_storage.remote.path import RemotePath

REPORT_SUFFIX = ".report.json"
_LARGEST_AMOUNT = 1e30


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _LARGEST_AMOUNT


def _is_metric(value: Any) -> bool:
    return value is None or type(value) is float or (type(value) is int and abs(value) < _LARGEST_AMOUNT)


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


def _object_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_item, value.values()))


_Metrics = dict[str, dict[str, list[float | None]]]
# For each type that a field of `Report` has: how an error describes it, and the check of a value.
_KINDS: dict[Any, tuple[str, Callable[[Any], bool]]] = {
    _Metrics: ("lists of numbers by data set and metric", _object_of(_object_of(_list_of(_is_metric)))),
    list[float]: ("a list of times", _list_of(_is_amount)),
    dict[str, float]: ("times by phase", _object_of(_is_amount)),
    list[Any]: ("a list", lambda value: isinstance(value, list)),
    int | None: ("a count", lambda value: type(value) is int and 0 <= value < 2**62),
    str | None: ("text", lambda value: isinstance(value, str)),
}


@dataclasses.dataclass(frozen=True)
class Report:
    """The values in a run's JSON report that `oocgbm inspect` shows. One that the file lacks is empty or None."""

    metrics: _Metrics = dataclasses.field(default_factory=dict)
    round_seconds: list[float] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    workers: list[Any] = dataclasses.field(default_factory=list)
    healed: list[Any] = dataclasses.field(default_factory=list)
    rounds: int | None = None
    best_iteration: int | None = None
    resumed_from: int | None = None
    store_bytes: int | None = None
    bytes_scanned: int | None = None
    bytes_from_disk: int | None = None
    bytes_to_device: int | None = None
    peak_gpu_bytes: int | None = None
    device: str | None = None
    device_name: str | None = None
    stopped_by: str | None = None
    model_digest: str | None = None


def model_digest(model: Model) -> str:
    """Return a hash of the model's feature names, splits and leaf values. Saving and loading does not change it."""
    # The names are hashed as one JSON list, a part at a time.
    digest = xxhash.xxh3_128(b"[")
    for index, run in enumerate(Names.of(model.feature_names).runs()):
        digest.update(b", " * (index > 0) + json.dumps(run)[1:-1].encode())
    digest.update(b"]")
    for field in ("split_feature", "threshold", "left_child", "right_child", "leaf_value"):
        digest.update(model.join_trees(field, np.float64).astype("<f8").tobytes())
    return digest.hexdigest()


def keep_report(booster: Booster, model_path: str | Location, params: Params) -> None:
    """Write the JSON report of `booster`'s run, with its `model_digest`, to `params.report` or beside `model_path`.

    The model is saved already, so a failure only logs a warning.
    """
    try:
        written = locate(params.report or model_path, params)
        # Skip a pipe. A piped model has no folder for a report, and training already wrote to a piped `report`.
        is_file = isinstance(written, RemotePath) or written.is_file()
        if is_file and (path := written if params.report else _beside(written)):
            if not params.report and path.is_file():
                _check_is_report(path)
            state = state_of(booster)
            digest = model_digest(state.model.select_rounds(0, booster.best_iteration))
            write_report(booster.report | {"model_digest": digest}, path, state.origins)
    except (OSError, InputError, StoreError) as error:
        log.warning("the model is saved, but not its report for `oocgbm inspect`: %s", error)


def _check_is_report(path: Location) -> None:
    """Raise unless the existing file at `path` is a run's report, so that a new report overwrites nothing else."""
    try:
        read_report(path)
    except InputError:
        raise InputError(f"{path} is not a report, and is left alone; remove it, or give report=FILE") from None


def find_report(model_path: Location, params: Params) -> Location | None:
    """Return `params.report` if it is set, or else MODEL.report.json beside `model_path` if that exists, or None."""
    if params.report:
        return locate(params.report, params)
    try:
        path = _beside(model_path)
        return path if path and path.is_file() else None
    except (OSError, StoreError) as error:
        log.warning("cannot look for a report beside the model: %s", error)
        return None


def _beside(model_path: Location) -> Location | None:
    """Return `model_path` + ".report.json". It is None if the model is a pipe or a signed URL."""
    if isinstance(model_path, RemotePath):
        # The signature in a URL is valid for one file only.
        return None if model_path.url.query else model_path.with_name(model_path.name + REPORT_SUFFIX)
    real = model_path.resolve() if model_path.is_symlink() else model_path
    return real.with_name(real.name + REPORT_SUFFIX) if real.is_file() else None


def read_report(path: Location) -> Report:
    """Read a run's JSON report into a `Report`. Raise if a field has the wrong type, and ignore other keys."""
    try:
        with path.open("rb") as file:
            # Read on only if the start looks like JSON, so that a large file of another kind is not read whole.
            start = file.read(100)
            content = json.loads(start + file.read() if b"{" in start else start)
    except OSError as error:
        raise InputError(f"cannot read the report {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(content, dict) or not content.keys() & {"metrics", "round_seconds", "seconds"}:
        raise _damaged(path, "it has neither metrics nor times")
    fields = [field for field in dataclasses.fields(Report) if content.get(field.name) is not None]
    for field in fields:
        kind, is_valid = _KINDS[field.type]
        if not is_valid(content[field.name]):
            raise _damaged(path, f"{field.name} is not {kind}")
    return Report(**{field.name: content[field.name] for field in fields})


def _damaged(path: Location, cause: str) -> InputError:
    return InputError(f"the report {path} is damaged: {cause}. The model can be inspected without it")
