"""Declares the subcommands, and builds their `--help` texts from those declarations and `params/table.py`."""

import textwrap
from dataclasses import dataclass, field

from oocgbm.params import PARAMETERS, Role
from oocgbm.params.table import help_texts

_HELP_WIDTH = 100


@dataclass(frozen=True)
class Command:
    """One subcommand's help and accepted arguments. Its code is `run` in cli/NAME.py, imported only when it runs."""

    name: str
    summary: str
    details: str
    inputs: tuple[str, ...] = ()
    """The usage line's names for the input paths, such as "MODEL". "INPUT..." is one or more, and "[PATH]" optional."""
    output: str | None = None
    """The placeholder after `-o` in the usage, such as "MODEL", or "[PAGE]" if optional. None means no `-o`."""
    switches: dict[str, str] = field(default_factory=dict)
    roles: tuple[Role, ...] = ()
    """The categories of parameters that the command uses. `also` adds single parameters. Others get a warning."""
    also: tuple[str, ...] = ()
    refused: tuple[str, ...] = ("rows", "valid_rows")
    """The parameters that the command rejects with an error, because merely ignoring them would mislead the user."""

    @property
    def needs_output(self) -> bool:
        return self.output is not None and not self.output.startswith("[")

    @property
    def usage(self) -> str:
        words = ["oocgbm", self.name, *self.inputs]
        if self.output:
            words.append(f"-o {self.output}" if self.needs_output else f"[-o {self.output.strip('[]')}]")
        words += [f"[--{switch}]" for switch in self.switches]
        return " ".join(words + (["[key=value ...]"] if self.roles else []))

    def takes(self, name: str) -> bool:
        """Return whether the parameter `name`, which must not be an alias, has an effect on this command."""
        return (PARAMETERS[name].role in self.roles or name in self.also) and name not in self.refused

    def help(self) -> str:
        sections = [f"usage: {self.usage}", textwrap.fill(f"{self.summary}. {self.details}", _HELP_WIDTH)]
        if self.switches:
            sections.append(_listing("Options", {f"--{name}": text for name, text in self.switches.items()}))
        for role in dict.fromkeys([*self.roles, *(PARAMETERS[name].role for name in self.also)]):
            entries = {
                f"{name}={parameter.default_text}": f"{help_texts()[name]} ({parameter.kind.description})"
                for name, parameter in PARAMETERS.items()
                if parameter.role is role and self.takes(name)
            }
            sections.append(_listing(role.value, entries))
        return "\n\n".join(sections)


_TRAINING_ROLES = tuple(role for role in Role if role not in (Role.FOLDS, Role.PREDICTION, Role.TASK))

COMMANDS = {
    command.name: command
    for command in (
        Command(
            "bin",
            "Bin files, folders or globs into a store",
            "Inputs are CSV, TSV, LibSVM, Parquet, Arrow, .npy, zarr, LightGBM's .bin, PLINK, VCF, BCF, BGEN, AnnData, "
            "Matrix Market or .npz. Bin validation data with reference=STORE.",
            inputs=("INPUT...",),
            output="STORE",
            roles=(Role.TEXT, Role.COLUMNS, Role.BINNING, Role.STORE, Role.MACHINE),
            also=("input_model", "seed", "row_numbers", "fold_column", "fold_group"),
        ),
        Command(
            "train",
            "Train a model",
            "DATA is a store, or a file, folder or glob that is binned first. MODEL is written in LightGBM's format. "
            "With labels or grid, MODEL is a folder, which gets a file for each model and summary.csv.",
            inputs=("DATA",),
            output="MODEL",
            roles=_TRAINING_ROLES,
            also=("snapshot_freq", "save_binary", "fold_column", "fold_group"),
            refused=("fold_file", "group_file", "oof"),
        ),
        Command(
            "cv",
            "Cross-validate a set of parameters",
            "DATA is as for train. The folds train together and share each scan of the store. "
            "The mean and standard deviation of each metric are printed.",
            inputs=("DATA",),
            roles=(Role.FOLDS, *_TRAINING_ROLES),
            also=("predict_raw_score",),
            refused=("valid", "valid_rows"),
        ),
        Command(
            "plan",
            "Show the memory, scans and time of a training run, before it starts",
            "It measures the rates that are not given, compares the modes of growing trees, and recommends one.",
            inputs=("STORE",),
            switches={"json": "Print one JSON object."},
            roles=_TRAINING_ROLES,
            refused=(),
        ),
        Command(
            "predict",
            "Predict from a store or from files",
            "OUT has a line for each row, as LightGBM writes it, or is Parquet if its name ends in .parquet. "
            "If id_column or the store gives the rows ids, each row's id comes first. "
            "If MODEL is a folder of models, OUT has a header and a column for each.",
            inputs=("MODEL", "DATA"),
            output="OUT",
            roles=(Role.PREDICTION, Role.TEXT, Role.COLUMNS, Role.MACHINE),
            also=("rows", "row_numbers"),
            refused=("valid_rows",),
        ),
        Command(
            "importance",
            "Write a ranked table of the features",
            "TABLE has each feature's splits and gain, a variant's chromosome and position, and with DATA the mean "
            "|SHAP| over its rows. It is CSV or Parquet if its name ends so, or has tabs. DATA is as for predict.",
            inputs=("MODEL", "[DATA]"),
            output="TABLE",
            roles=(Role.TEXT, Role.COLUMNS, Role.MACHINE),
            also=("rows", "row_numbers", "absent_columns", "start_iteration_predict", "num_iteration_predict"),
            refused=("valid_rows",),
        ),
        Command(
            "inspect",
            "Summarise a model and its top features",
            "With -o it writes one self-contained HTML page. Metrics and times come from MODEL.report.json, "
            "which train writes, or from report=FILE.",
            inputs=("MODEL",),
            output="[PAGE]",
            roles=(Role.MACHINE,),
            also=("report",),
        ),
        Command(
            "info",
            "Describe a store and its features",
            "It reads no bins. STORE may also be a model file; --json then lists the codes of its categories.",
            inputs=("STORE",),
            switches={"json": "Print one JSON object.", "all": "List every feature, however many there are."},
            roles=(Role.MACHINE,),
        ),
        Command(
            "verify",
            "Check every file of a store",
            "Each damaged or missing file is named in an error.",
            inputs=("STORE",),
            roles=(Role.MACHINE,),
        ),
        Command(
            "rewrite",
            "Make a compact copy of a store, or of some of its rows and features",
            "The copy has the same bins, in whole blocks of the current format. "
            "With overwrite=true, NEW may be STORE itself.",
            inputs=("STORE",),
            output="NEW",
            roles=(Role.MACHINE,),
            also=("rows", "row_numbers", "use_columns", "ignore_column", "chunk_rows", "chunk_features", "overwrite"),
            refused=("valid_rows", "append", "reference", "label_column", "weight_column"),
        ),
        Command(
            "doctor",
            "Check this machine, and say what to install or change",
            "It lists the GPUs, driver, CuPy and memory, compares each GPU's results with the CPU's, and measures PCIe "
            "and the disk of PATH, which is a store or a folder (by default scratch_dir). It exits with 2 on a fault.",
            inputs=("[PATH]",),
            switches={"json": "Print one JSON object."},
            roles=(Role.MACHINE,),
        ),
        Command(
            "demo",
            "Bin, train out of core and predict on generated data",
            "It downloads nothing and leaves nothing behind.",
            roles=(Role.MACHINE,),
        ),
    )
}

# The command that does the work of each of LightGBM's tasks.
TASKS = {"train": "train", "predict": "predict", "save_binary": "bin", "refit": "train"}

CONFIG_FORM = Command(
    "config=FILE",
    "Run a LightGBM config",
    "FILE has key = value lines, and may be left out. The command line overrides the file, and within each a "
    "parameter's own name overrides its aliases. Each task also takes the parameters of its command (train, predict "
    "or bin; refit takes train's), and ignores those of the other tasks.",
    roles=(Role.TASK,),
    also=("valid", "input_model"),
)


def overview() -> str:
    return "\n\n".join(
        [
            f"usage: oocgbm COMMAND [ARGUMENTS] [key=value ...]\n       {CONFIG_FORM.usage}",
            "Trains gradient-boosted trees on tables larger than the GPU's memory, or the machine's.",
            _listing("Commands", {name: command.summary for name, command in COMMANDS.items()}),
            "Parameters have LightGBM's names; `--max-bin 15` means `max_bin=15`.\n"
            "`oocgbm COMMAND --help` lists them, and `oocgbm --version` prints the version.\n"
            "The second form runs a LightGBM config; see `oocgbm help config`.",
        ]
    )


def _listing(heading: str, entries: dict[str, str]) -> str:
    width = max(map(len, entries)) + 4
    lines = [
        textwrap.fill(text, _HELP_WIDTH, initial_indent=f"  {term}".ljust(width), subsequent_indent=" " * width)
        for term, text in entries.items()
    ]
    return "\n".join([f"{heading}:", *lines])
