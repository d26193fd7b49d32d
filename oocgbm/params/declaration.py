"""`Role` and `Parameter`, with which `table.py` declares parameters, and `as_text`, which formats their values."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any

from oocgbm.params.kinds import Kind


class Role(enum.Enum):
    """A category of parameters (not a column's role). The value is its heading in `--help` and docs/parameters.md."""

    OBJECTIVE = "Objective"
    BOOSTING = "Boosting"
    SAMPLING = "Sampling rows and features"
    SCANS = "Fewer scans"
    ROWS = "Part of the data"
    EVALUATION = "Evaluation"
    FOLDS = "Cross-validation"
    MANY = "Many models"
    LONG_RUNS = "Long runs"
    TEXT = "Text files"
    COLUMNS = "Columns of the input"
    BINNING = "Binning"
    STORE = "Writing a store"
    PREDICTION = "Prediction"
    RATES = "Measured rates, for a plan"
    MACHINE = "Device, memory and logging"
    TASK = "LightGBM's command line"

    def __call__(self, default: Any, kind: Kind, aliases: str = "") -> Any:
        """Return a dataclass field of `Table` that declares a parameter in this category. Spaces separate `aliases`."""
        parameter = Parameter(default, kind, self, tuple(aliases.split()))
        return dataclasses.field(default=default, metadata={"parameter": parameter})


@dataclass(frozen=True)
class Parameter:
    """One parameter's default, kind of value, category (`role`) and aliases. `table.help_texts` has its help."""

    default: Any
    kind: Kind
    role: Role
    aliases: tuple[str, ...]

    @property
    def default_text(self) -> str:
        """The default as a user would type it. A default of None is "auto" where that is accepted, or else empty."""
        if self.default is None:
            return "auto" if self.kind.description.endswith("auto") else ""
        return str(self.default).lower() if isinstance(self.default, bool) else as_text(self.default)


def as_text(value: Any) -> str:
    """Return a parameter's value as LightGBM's model files write it, such as `1` for True or `[0,1],[2]`."""
    if isinstance(value, tuple):
        return ",".join(f"[{as_text(item)}]" if isinstance(item, tuple) else as_text(item) for item in value)
    if isinstance(value, bool):
        return str(int(value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
