"""Reads LightGBM's model text. It checks every index, since the prediction kernels check none."""

import contextlib
import io
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord, checked_texts
from oocgbm.model.ensemble import Model
from oocgbm.model.outputs import output_transform
from oocgbm.model.tree import CATEGORICAL, MISSING_SHIFT, Tree
from oocgbm.model.written_names import with_originals
from oocgbm.params import Params, parse_text_options
from oocgbm.params.unimplemented import BOOLEANS
from oocgbm_storage import Names
from oocgbm_storage.locations import Location

_INT32_MAX = 2**31 - 1
_MOST_CLASSES = 1 << 20
_PIECE_LETTERS = 1 << 18
_BYTE_ORDER_MARK = "\ufeff"


def read_model(path: Location) -> Model:
    try:
        with io.TextIOWrapper(path.open("rb"), encoding="utf-8", errors="replace") as file:
            return _parse(file, f"model file {path}")
    except OSError as error:
        raise InputError(f"cannot read model file {path}: {error.strerror}") from None


def parse_model(text: str) -> Model:
    # A StringIO would take four bytes for each letter.
    encoded = io.BytesIO(text.encode("utf-8", "surrogatepass"))
    return _parse(io.TextIOWrapper(encoded, encoding="utf-8", errors="surrogatepass"), "model_str")


@contextlib.contextmanager
def _expecting(key: str, expected: str) -> Iterator[None]:
    """Turn a failure to make sense of the JSON in the line `key` into the error that it is not `expected`."""
    try:
        yield
    except (InputError, ValueError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{key} is not {expected}") from None


class _Fields(dict[str, str]):
    """The `key=value` lines of the header or of one tree."""

    def words(self, key: str, count: int, collect: Callable[[Iterable[str]], Sequence[str]] = list) -> Sequence[str]:
        """Return the `count` words of the line `key`, in the sequence that `collect` makes of them."""
        if key not in self:
            raise InputError(f"{key} is missing")
        words = collect(filter(None, itertools.chain.from_iterable(_split_in_pieces(self[key]))))
        if len(words) != count:
            raise InputError(f"{key} has {len(words)} values, not {count}")
        return words

    def take_names(self, key: str, count: int) -> Sequence[str]:
        """Return the words of a line that has one for each feature, and drop the line, which may be very long."""
        names = self.words(key, count, Names.of)
        del self[key]
        return names

    def floats(self, key: str, count: int) -> np.ndarray:
        return self._numbers(key, count, np.float64, "a number")

    def integers(self, key: str, count: int, low: int, high: int) -> np.ndarray:
        values = self._numbers(key, count, np.int64, "a 64-bit integer")
        for value in values[(values < low) | (values > high)][:1]:
            raise InputError(f"{key} holds {value}, which is not between {low} and {high}")
        return values

    def integer(self, key: str, low: int, high: int = _INT32_MAX) -> int:
        return int(self.integers(key, 1, low, high)[0])

    def statistics(self, key: str, count: int, dtype: type) -> np.ndarray:
        """Return the `count` row counts, weights or gains in the line `key`, or zeros if the model lacks that line."""
        if not self.get(key):
            return np.zeros(count, dtype)
        if dtype is np.float64:
            return self.floats(key, count)
        # LightGBM's own counts can have wrapped around.
        return self.integers(key, count, -(2**31), (2**63 - 1) // max(count, 1))

    @contextlib.contextmanager
    def json_value(self, key: str, default: str, expected: str) -> Iterator[Any]:
        """Yield line `key` (or `default`) as parsed JSON. A failure in the `with` says that it is not `expected`."""
        with _expecting(key, expected):
            yield json.loads(self.get(key) or default)

    def _numbers(self, key: str, count: int, dtype: type, kind: str) -> np.ndarray:
        words = self.words(key, count)
        try:
            return np.array(words, dtype)
        except (ValueError, OverflowError):
            raise InputError(f"{key} holds a value that is not {kind}") from None


def _split_in_pieces(line: str) -> Iterator[list[str]]:
    """Split a line at its spaces, a piece at a time. LightGBM leaves other white space in feature names."""
    start = 0
    while (stop := line.find(" ", start + _PIECE_LETTERS)) >= 0:
        yield line[start:stop].split(" ")
        start = stop
    yield line[start:].split(" ")


def _parse(file: io.TextIOBase, source: str) -> Model:
    # The limit keeps a large file of another kind from being read whole.
    if file.readline(100).lstrip(_BYTE_ORDER_MARK).strip() != "tree":
        raise InputError(f"{source} is not a LightGBM text model: its first line is not 'tree'")
    lines = enumerate(map(operator.methodcaller("rstrip", "\n"), file), start=2)
    sections = _sections(lines, source)
    _, _, header = next(sections)
    try:
        model = _parse_header(header)
    except InputError as error:
        raise InputError(f"{source}, header: {error}") from None
    for index, (line_number, title, fields) in enumerate(sections):
        try:
            if title != f"Tree={index}":
                raise InputError(f"expected 'Tree={index}', not {title[:40]!r}")
            model.trees.append(_parse_tree(fields, len(model.feature_names)))
        except InputError as error:
            raise InputError(f"{source}, tree {index} at line {line_number}: {error}") from None
    trees, listed = len(model.trees), len(header.get("tree_sizes", "").split())
    if "tree_sizes" in header and trees != listed:
        raise InputError(f"{source} has {trees} trees, but tree_sizes lists {listed}")
    if trees % model.trees_per_round:
        raise InputError(f"{source} has {trees} trees, which is not whole rounds of {model.trees_per_round}")
    _parse_footer((line for _, line in lines), model, source)
    return model


def _sections(lines: Iterator[tuple[int, str]], source: str) -> Iterator[tuple[int, str, _Fields]]:
    """Yield (line number, title line, `key=value` pairs) for the header of a model file, and then for each tree."""
    start, title, fields = 1, "tree", _Fields()
    for line_number, line in lines:
        key, _, value = line.partition("=")
        if key in ("Tree", "end of trees"):
            yield start, title, fields
            if key != "Tree":
                return
            start, title, fields = line_number, line.rstrip(), _Fields()
        elif key in fields:
            raise InputError(f"{source}, line {line_number}: {key[:40]!r} is given twice")
        elif key.strip():
            fields[key] = value
    raise InputError(f"{source} is truncated: it has no 'end of trees' line")


def _parse_header(header: _Fields) -> Model:
    features = header.integer("max_feature_idx", 0) + 1
    num_class = header.integer("num_class", 1, _MOST_CLASSES)
    objective = header.get("trained_objective", header.get("objective", "")).strip()
    output_transform(objective)
    if num_class > 1 and not objective.startswith(("multiclass", "custom")) and objective:
        raise InputError(f"num_class is {num_class}, but objective {objective[:40]!r} has one output")
    if "num_tree_per_iteration" in header and header.integer("num_tree_per_iteration", 1) != num_class:
        raise InputError(f"num_tree_per_iteration differs from num_class, which is {num_class}")
    model = Model(
        objective=objective,
        trees_per_round=num_class,
        label_index=header.integer("label_index", -1),
        feature_names=header.take_names("feature_names", features),
        feature_infos=header.take_names("feature_infos", features),
        average_output="average_output" in header,
        monotone_constraints=header.get("monotone_constraints", ""),
    )
    _parse_our_lines(header, model, features)
    return model


def _parse_our_lines(header: _Fields, model: Model, features: int) -> None:
    """Read the header lines that oocgbm adds to LightGBM's format into `model`."""
    with _expecting("original_feature_names", "a JSON object of names by feature index"):
        originals = header.pop("original_feature_names", "") or "{}"
        model.feature_names = with_originals(Names.of(model.feature_names), originals)
    with header.json_value(
        "category_names", "{}", "a JSON object of lists of distinct names by feature index"
    ) as lists:
        model.categories = {int(feature): _distinct_texts(names) for feature, names in lists.items()}
        if not all(0 <= feature < features for feature in model.categories):
            raise ValueError
    words = header.get("pandas_features", "").split()
    if not all(word.isascii() and word.isdecimal() and len(word) < 10 and int(word) < features for word in words):
        raise InputError("pandas_features is not a list of feature indices")
    model.pandas_features = sorted(set(map(int, words)))
    with header.json_value("column_names", "[]", "a JSON list of a name for each feature") as names:
        model.column_names = _distinct_texts(names)
        if len(names) not in (0, features):
            raise ValueError
    with header.json_value("label_classes", "[]", "a JSON list of two names or more") as classes:
        model.label_classes = _distinct_texts(classes)
        if len(classes) == 1:
            raise ValueError
    with header.json_value("text_options", "{}", "a JSON object of parameters for text files") as options:
        parse_text_options(options)
        model.text_options = options
    with header.json_value("column_record", "{}", "a JSON object that describes the columns") as record:
        model.column_record = ColumnRecord.parse(record, features)


def _distinct_texts(values: Any) -> list[str]:
    if len(set(texts := checked_texts(values))) < len(texts):
        raise ValueError
    return texts


def _parse_tree(fields: _Fields, features: int) -> Tree:
    if fields.get("is_linear", "0").strip() != "0":
        raise InputError("linear trees (linear_tree=true) are not supported")
    leaves = fields.integer("num_leaves", 1)
    splits = leaves - 1
    if leaves == 1:
        fields.update(dict.fromkeys(("split_feature", "threshold", "decision_type", "left_child", "right_child"), ""))
    tree = Tree(
        split_feature=fields.integers("split_feature", splits, 0, features - 1).astype(np.int32),
        split_gain=_as_float32(fields.statistics("split_gain", splits, np.float64)),
        threshold=fields.floats("threshold", splits),
        decision_type=fields.integers("decision_type", splits, 0, (3 << MISSING_SHIFT) - 1).astype(np.uint8),
        left_child=fields.integers("left_child", splits, -leaves, splits - 1).astype(np.int32),
        right_child=fields.integers("right_child", splits, -leaves, splits - 1).astype(np.int32),
        leaf_value=fields.floats("leaf_value", leaves),
        leaf_weight=fields.statistics("leaf_weight", leaves, np.float64),
        leaf_count=fields.statistics("leaf_count", leaves, np.int64),
        internal_value=fields.statistics("internal_value", splits, np.float64),
        internal_weight=fields.statistics("internal_weight", splits, np.float64),
        internal_count=fields.statistics("internal_count", splits, np.int64),
        shrinkage=float(fields.floats("shrinkage", 1)[0]) if "shrinkage" in fields else 1.0,
    )
    if np.isnan(tree.threshold).any():
        raise InputError("a threshold is NaN")
    if splits:
        _check_shape(tree)
    _parse_categories(fields, tree)
    if "leaf_rows" in fields:
        tree.leaf_count = fields.statistics("leaf_rows", leaves, np.int64)
        tree.internal_count = tree.sum_below_splits(tree.leaf_count)
    return tree


def _as_float32(gains: np.ndarray) -> np.ndarray:
    """Round gains to float32 as LightGBM does, so that importances match its own. Any that do not fit stay as is."""
    limits = np.finfo(np.float32)
    fits = (gains >= limits.tiny) & (gains <= limits.max)
    gains[fits] = gains[fits].astype(np.float32)
    return gains


def _check_shape(tree: Tree) -> None:
    leaves, splits = tree.num_leaves, tree.num_leaves - 1
    children = np.concatenate([tree.left_child, tree.right_child])
    parent_counts = np.bincount(children + leaves, minlength=leaves + splits)
    if parent_counts[leaves] or parent_counts.max() > 1:
        raise InputError("left_child and right_child do not form a tree: a node is reached twice")
    # Every node but the root now has one parent, yet some may form a cycle that is apart from the root.
    ancestors = np.zeros(splits + leaves, np.int64)
    ancestors[children] = np.arange(2 * splits) % splits
    for _ in range(splits.bit_length()):
        ancestors = ancestors[ancestors]
    if ancestors.any():
        raise InputError("left_child and right_child do not form a tree: they hold a cycle")


def _parse_categories(fields: _Fields, tree: Tree) -> None:
    sets = fields.integer("num_cat", 0)
    chosen = tree.threshold[tree.decision_type & CATEGORICAL != 0]
    for index in chosen[(chosen < 0) | (chosen >= sets) | (chosen != np.floor(chosen))][:1]:
        raise InputError(f"a categorical split has threshold {index:g}, but num_cat is {sets}")
    if sets:
        boundaries = fields.integers("cat_boundaries", sets + 1, 0, _INT32_MAX)
        if boundaries[0] != 0 or (np.diff(boundaries) < 0).any():
            raise InputError("cat_boundaries does not rise from 0")
        tree.cat_boundaries = boundaries
        tree.cat_threshold = fields.integers("cat_threshold", int(boundaries[-1]), 0, 2**32 - 1).astype(np.uint32)


def _parse_footer(lines: Iterable[str], model: Model, source: str) -> None:
    in_parameters = False
    for line in lines:
        if line in ("parameters:", "end of parameters"):
            in_parameters = line == "parameters:"
        elif in_parameters and line.startswith("[") and line.endswith("]"):
            name, _, value = line[1:-1].partition(":")
            model.parameters[name] = value.strip()
        elif line.startswith("pandas_categorical:"):
            model.pandas_categorical = line.removeprefix("pandas_categorical:")
            if not model.pandas_categorical.rstrip().endswith(("null", "]")):
                raise InputError(f"{source} is truncated: its pandas_categorical line is cut short")
    if in_parameters:
        raise InputError(f"{source} is truncated: it has no 'end of parameters' line")


def typed_parameters(texts: Mapping[str, str]) -> dict[str, Any]:
    """Parse a model's parameter `texts` to numbers, booleans and lists, as LightGBM does. Empty texts are dropped."""
    defaults = vars(Params()) | dict.fromkeys(("header", *BOOLEANS), False)
    defaults["gpu_device_id"] = -1  # LightGBM has one number, where we take a list.
    return {name: _typed(text, defaults.get(name)) for name, text in texts.items() if text}


def _typed(text: str, default: Any) -> Any:
    if isinstance(default, bool) and text in ("0", "1"):
        return text == "1"
    try:
        values = json.loads(f"[{text}]")
    except (ValueError, RecursionError):
        return text.split(",") if isinstance(default, tuple) else text
    return values[0] if len(values) == 1 and not isinstance(default, tuple) else values
