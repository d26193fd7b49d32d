"""A run's checkpoints: a chain of files, each with the run's parameters, data digests and newest rounds.

docs/formats.md has the format. The fields of `Tree` and the keys of a mode's state are part of it.
"""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.training_protocol import RoundTrees
from oocgbm.columns.names import numbered_constraints
from oocgbm.errors import InputError
from oocgbm.files.folder_lock import folder_lock
from oocgbm.files.locations import locate
from oocgbm.files.origins import CHECKPOINT_NAME, Origins
from oocgbm.files.output import remove_partial_files, rename, write_whole
from oocgbm.model import Tree
from oocgbm.modes.plain import ModeState
from oocgbm.params import Params
from oocgbm.params.recorded import recorded_binning
from oocgbm.params.table import DART_PARAMETERS
from oocgbm.planning.design import WorkingSizes
from oocgbm.runs.run_stores import RunStores
from oocgbm.runtime.progress import beat, log
from oocgbm.training_data.targets import cut_rows
from oocgbm_storage.locations import Location

FORMAT_VERSION = 1

_MAGIC = b"oocgbm checkpoint "
_TREE_TYPES = {
    "split_feature": np.int32,
    "decision_type": np.uint8,
    "left_child": np.int32,
    "right_child": np.int32,
    "leaf_count": np.int64,
    "internal_count": np.int64,
    "cat_boundaries": np.int64,
    "cat_threshold": np.uint32,
}
_BINNED_ANEW = "if the data is the same, it is now binned differently: bin it with 0.1.0, and resume from that store"
_MOST_NAMED = 4
_TREE_FIELDS = ("split_feature", "threshold", "decision_type", "left_child", "right_child", "leaf_value")
_WORDS = {
    "evaluated": "the list of evaluated data sets",
    "ignore_column": "ignore_column or use_columns",
    "init_scores": "initial scores",
    "refit": "the task or refit_decay_rate",
    "rows": "choice of rows",
}

Identity = dict[str, dict[str, str]]
"""A run's parameters under "parameters", and a digest of each input under "data". Checkpoints store both.

An absent key stands for "", so a key that a later release adds must be "" for a run that does not use it.
"""
Results = Sequence[Any]
"""A round's metrics, each as (data set, metric, value, higher is better), and under `cv` the standard deviation."""


class Record(NamedTuple):
    """One finished round: the tree that was grown for each class of each model, and each trial's metrics."""

    trees: RoundTrees
    results: Sequence[Results]


@dataclasses.dataclass(frozen=True)
class Standing:
    """What a trial's callbacks have done to it, and whether it has failed. The fields' names are part of the format."""

    reset_parameters: dict[str, str] = dataclasses.field(default_factory=dict)
    """The parameters that callbacks have changed, with their new values."""
    is_ended_by_callback: bool = False
    best: tuple[int, Results] | None = None
    """If a user's own callback ended the trial while others went on: the round that it chose, and those metrics."""
    failure: str | None = None


@dataclasses.dataclass(frozen=True)
class Position:
    """A run's state between two rounds, apart from its trees: the rounds done, and the mode's and trials' state."""

    rounds: int = 0
    mode_state: ModeState = dataclasses.field(default_factory=dict)
    standings: Mapping[int, Standing] = dataclasses.field(default_factory=dict)
    """By the number of the trial. One that is absent has the default."""


class Saved(NamedTuple):
    """The rounds and state that were loaded from a run's checkpoints. The defaults stand for a fresh run."""

    records: Sequence[Record] = ()
    position: Position = Position()
    sizes: WorkingSizes | None = None


class Checkpoints:
    """Loads and writes a run's checkpoint files in one folder. Each file adds the rounds since the file before."""

    def __init__(self, folder: Location, identity: Identity, stores: RunStores, origins: Origins) -> None:
        self.folder, self._identity, self._stores, self._origins = folder, identity, stores, origins
        self.rounds = 0
        """The number of rounds that the checkpoint files hold so far."""
        self._last_checksum = ""

    def load(self) -> Saved:
        """Read the checkpoint files up to the first damaged or missing one. Rename the rest to `*.set-aside`."""
        records: list[Record] = []
        position, sizes = Position(), None
        names = {path: CHECKPOINT_NAME.fullmatch(path.name) for path in self.folder.iterdir()}
        paths = sorted(((int(name[1]), path) for path, name in names.items() if name), key=lambda pair: pair[0])
        for index, (_, path) in enumerate(paths):
            beat()
            try:
                checksum, content = _read(path)
                if changes := self._changes_since(content):
                    raise InputError(
                        f"the checkpoint in {self.folder} is of another run: {'; '.join(changes)}. "
                        "Undo that to resume it, or give another checkpoint_dir"
                    )
                if content["previous"] != self._last_checksum:
                    raise ValueError("the checkpoint before it is missing")
                new = [
                    Record([tree and _tree_of(tree) for tree in trees], [list(map(tuple, own)) for own in results])
                    for trees, *results in content["rounds"]
                ]
                later = (
                    _position_of(len(records) + len(new), content["position"]),
                    WorkingSizes(*content["working_sizes"]),
                )
            except InputError:
                raise
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as damage:
                self._set_aside([path for _, path in paths[index:]], damage, len(records))
                break
            records += new
            (position, sizes), self._last_checksum = later, checksum
        self.rounds = len(records)
        return Saved(records, position, sizes)

    def _changes_since(self, content: dict[str, Any]) -> list[str]:
        """List how this run differs from the one in a checkpoint's `content`. Another store format is no difference."""
        before, now = content["identity"], self._identity
        converted = self._stores.converted_since(content.get("store_formats"))
        saved = {number: before["data"].get(f"store/{number}", "") for number in converted}

        def changes_but_for(numbers: Iterable[int]) -> list[str]:
            data = now["data"] | {f"store/{number}": saved[number] for number in numbers}
            return _differences(before, now | {"data": data})

        # Comparing a store with one of format 1 takes a whole read, so it comes last.
        if changes := changes_but_for(converted):
            return changes
        changes = changes_but_for(number for number in converted if self._stores.had_fingerprint(number, saved[number]))
        return [*changes, _BINNED_ANEW] if changes else []

    def save(self, records: Sequence[Record], position: Position, sizes: WorkingSizes) -> None:
        """Write a file with the unsaved rounds (`records`) up to `position`, if any, and the working sets' `sizes`."""
        if position.rounds <= self.rounds:
            return
        new = records[self.rounds : position.rounds]
        content = {
            "format_version": FORMAT_VERSION,
            "previous": self._last_checksum,
            "identity": self._identity,
            "store_generation": self._stores.generation,
            "store_formats": self._stores.formats,
            "working_sizes": sizes,
            "position": _fields_of_position(position, len(new[0].results)),
            "rounds": [[[tree and _fields_of(tree) for tree in trees], *results] for trees, results in new],
        }
        body = json.dumps(content, separators=(",", ":")).encode("ascii") + b"\n"
        checksum = xxhash.xxh3_64_hexdigest(body)
        write_whole(_path_of(self.folder, position.rounds), _MAGIC + checksum.encode() + b"\n" + body, self._origins)
        self.rounds, self._last_checksum = position.rounds, checksum
        log.debug("Checkpointed %d rounds in %s", self.rounds, self.folder)

    def _set_aside(self, paths: list[Location], damage: Exception, rounds: int) -> None:
        cause = damage if type(damage) is ValueError else "its content makes no sense"
        going_on = f"going back to the checkpoint of {rounds} rounds" if rounds else "starting again"
        log.warning("the checkpoint %s cannot be used (%s); %s", paths[0], cause, going_on)
        existing = {path.name for path in self.folder.iterdir()}
        for path in reversed(paths):
            names = (
                path.with_suffix(f".{copy}.set-aside" if copy else ".set-aside").name for copy in itertools.count()
            )
            rename(path, next(name for name in names if name not in existing))


def with_interval_of_checkpoint(params: Params) -> Params:
    """Return `params` with the `working_set_refresh` that the run began with, unless they give one.

    The default was 25 in 0.1.0, and its runs must go on as they began.
    """
    if "working_set_refresh" in params.given or not (params.working_set_features and params.checkpoint_dir):
        return params
    paths = [path for path in locate(params.checkpoint_dir, params).iterdir() if CHECKPOINT_NAME.fullmatch(path.name)]
    # `Checkpoints.load` reports a file that cannot be used.
    with contextlib.suppress(InputError, ValueError, KeyError, TypeError, RecursionError):
        if _read(min(paths, key=lambda path: path.name))[1]["identity"]["parameters"]["working_set_refresh"] == "25":
            return params.updated({"working_set_refresh": 25})
    return params


@contextlib.contextmanager
def locked_folder(path: Location, origins: Origins) -> Iterator[None]:
    """Lock the checkpoint folder and remove a killed run's partial files. `origins` decide who may read the folder."""
    origins.check(_path_of(path, 0), in_folder=path)
    with folder_lock(path, "another run", origins.access.readers_at(path)):
        if isinstance(path, Path):
            remove_partial_files(path, CHECKPOINT_NAME)
        yield


def _path_of(folder: Location, rounds: int) -> Location:
    return folder / f"checkpoint-{rounds:08}.oocgbm"


def _read(path: Location) -> tuple[str, dict[str, Any]]:
    head, _, body = path.read_bytes().partition(b"\n")
    checksum = xxhash.xxh3_64_hexdigest(body)
    if head != _MAGIC + checksum.encode():
        raise ValueError("it is damaged: its checksum is wrong")
    content = json.loads(body)
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {content['format_version']}, and this oocgbm reads up to "
            f"{FORMAT_VERSION}: upgrade it"
        )
    return checksum, content


def _fields_of_position(position: Position, trials: int) -> dict[str, Any]:
    standings = [vars(position.standings.get(number, Standing())) for number in range(trials)]
    return {"growth": position.mode_state, **(standings[0] if trials == 1 else {"trials": standings})}


def _position_of(rounds: int, fields: dict[str, Any]) -> Position:
    standings = [
        Standing(own["reset_parameters"], own["is_ended_by_callback"], own.get("best"), own.get("failure"))
        for own in fields.get("trials", [fields])
    ]
    return Position(rounds, fields["growth"], dict(enumerate(standings)))


def _fields_of(tree: Tree) -> dict[str, Any]:
    """Return a tree's fields for JSON, which unlike the model text keeps every digit."""
    return {name: np.asarray(value).tolist() for name, value in vars(tree).items() if value is not None}


def _tree_of(fields: dict[str, Any]) -> Tree:
    arrays = {name: np.array(values, _TREE_TYPES.get(name, np.float64)) for name, values in fields.items()}
    return Tree(shrinkage=float(arrays.pop("shrinkage")), **arrays)


def identify(params: Params, spec: RunSpec, evaluated: Sequence[str]) -> Identity:
    """Return the parameters and data digests that a resumed run must match. `evaluated` names the evaluated sets."""
    trees = spec.input_trees or spec.refitted_trees
    parts = [getattr(tree, name) for tree in trees for name in _TREE_FIELDS]
    parts += [tree.cat_threshold for tree in trees if tree.cat_threshold is not None]
    data = {
        "evaluated": ", ".join(evaluated),
        "ignore_column": _digest([spec.data.ignored_features]),
        "forcedsplits_filename": _digest([np.array(forced)]) if (forced := spec.constraints.forced) else "",
        "input_model": _digest(parts),
        "refit": str(spec.refit_decay_rate) if spec.refitted_trees else "",
    }
    for number, (store, targets, _, queries, _) in enumerate(spec.data.sets):
        columns = {"labels": targets.labels, "weights": targets.weights, "init_scores": targets.init_scores}
        columns["positions"] = targets.positions.read if targets.positions else None
        for column, read in columns.items():
            data[f"{column}/{number}"] = _digest_column(read, store.rows) if read else ""
        chosen = [_digest_column(selection.mask, store.rows) for selection in spec.data.selections(number)]
        data[f"{'folds' if len(chosen) > 1 else 'rows'}/{number}"] = " ".join(chosen)
        data[f"queries/{number}"] = queries.digest() if queries else ""
        data[f"store/{number}"] = store.fingerprint
    constraints = numbered_constraints(params, spec.data.store.features.names)
    parameters = params.updated(recorded_binning(spec.data.store) | constraints).for_model()
    idle = ["num_iterations", *_idle_parameters(params, spec)]
    return {"parameters": {name: value for name, value in parameters.items() if name not in idle}, "data": data}


def joined_identity(parts: Mapping[str, Identity], data: dict[str, str]) -> Identity:
    """Return the identity of a run with several `parts`, by phrases such as "in fold 2". `data` is of the whole run."""
    identity: Identity = {"parameters": {}, "data": dict(data)}
    for phrase, own in parts.items():
        # Defaults are left out, so that a parameter which a later release adds is no difference.
        for name, text in sorted(own["parameters"].items() - Params().for_model().items()):
            identity["parameters"][f"{name} {phrase}"] = text
        for key, digest in own["data"].items():
            part, slash, data_set = key.partition("/")
            identity["data"][f"{part} {phrase}{slash}{data_set}"] = digest
    return identity


def _idle_parameters(params: Params, spec: RunSpec) -> Iterator[str]:
    """Yield parameters of features that the run does not use. The checkpoints of 0.1.0 lack them, even if given."""
    if spec.constraints.gain_factors is None:
        yield "feature_contri"
    if not spec.drops_trees:
        yield from DART_PARAMETERS
    if not params.use_quantized_grad:
        yield from ("num_grad_quant_bins", "stochastic_rounding", "quant_train_renew_leaf")
    if params.objective != "rank_xendcg":
        yield "objective_seed"
    if not spec.models[0].targets.positions:
        yield "lambdarank_position_bias_regularization"


def _differences(before: Identity, now: Identity) -> list[str]:
    """List how the run `now` differs from the saved one. A parameter that one side lacks counts as its default."""
    defaults = Params().for_model()
    changes = []
    for name in {**before["parameters"], **now["parameters"]}:
        default = defaults.get(name.partition(" ")[0], "off")
        old, new = (side["parameters"].get(name, default) for side in (before, now))
        if old != new:
            changes.append(f"{name} was {old or 'unset'} and is now {new or 'unset'}")
    old_data, new_data = before["data"], now["data"]
    keys = [key for key in new_data | old_data if old_data.get(key, "") != new_data.get(key, "")]
    if keys:
        changes.append(f"there is a change in {', '.join(map(_in_words, keys[:_MOST_NAMED]))}")
    if "rows/0" in keys and "valid_rows" in new_data["evaluated"]:
        changes.append("a run that trained on its valid_rows too needs allow_overlap=true")
    if any(key.startswith(("rows/", "folds/")) for key in keys):
        changes.append("a run whose row numbers did not count skipped rows needs row_numbers=stored")
    return changes


def _in_words(key: str) -> str:
    part, _, number = key.partition("/")
    words = _WORDS.get(part, part)
    if not number:
        return words
    return f"the {words} of {'the training data' if number == '0' else f'validation set {number}'}"


def _digest(arrays: Iterable[np.ndarray]) -> str:
    """Return a hash of the values that does not depend on how they are cut into arrays."""
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, np.uint8 if array.dtype == bool else "<f8").data)
    return digest.hexdigest()


def _digest_column(read: Callable[[int, int], np.ndarray], rows: int) -> str:
    return _digest(read(piece.start, piece.stop) for piece in cut_rows(range(rows)))
