"""What the table says of a parameter, and how a value is written back as text."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any

from oocgbm.params.kinds import Kind


class Role(enum.Enum):
    """What a parameter acts on. The values are the headings in `--help` and in the reference page."""

    OBJECTIVE = "Objective"
    BOOSTING = "Boosting"
    SAMPLING = "Sampling rows and features"
    SCANS = "Fewer scans"
    ROWS = "Part of the data"
    EVALUATION = "Evaluation"
    FOLDS = "Cross-validation"
    LONG_RUNS = "Long runs"
    TEXT = "Text files"
    COLUMNS = "Columns of the input"
    BINNING = "Binning"
    STORE = "Writing a store"
    PREDICTION = "Prediction"
    RATES = "Measured rates, for a plan"
    MACHINE = "Device, memory and logging"
    TASK = "LightGBM's command line"


@dataclass(frozen=True)
class Parameter:
    default: Any
    kind: Kind
    role: Role
    help: str
    aliases: tuple[str, ...]

    @property
    def default_text(self) -> str:
        """The default as it would be typed; empty where the parameter is unset by default."""
        if self.default is None:
            return "auto" if self.kind.description.endswith("auto") else ""
        return str(self.default).lower() if isinstance(self.default, bool) else as_text(self.default)


def declarer(role: Role) -> Any:
    """Makes the table's fields for one role."""

    def declare(default: Any, kind: Kind, help: str, aliases: str = "") -> Any:
        parameter = Parameter(default, kind, role, help, tuple(aliases.split()))
        return dataclasses.field(default=default, metadata={"parameter": parameter})

    return declare


def as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(f"[{as_text(item)}]" if isinstance(item, tuple) else as_text(item) for item in value)
    if isinstance(value, bool):
        return str(int(value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
