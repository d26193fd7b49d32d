"""The parameters of `oocgbm config=FILE`. One file serves every task, so each task takes only what concerns it."""

from collections.abc import Sequence

from oocgbm.cli.commands import COMMANDS, TASKS
from oocgbm.cli.config_file import COMMAND_LINE, Setting, read_settings
from oocgbm.errors import ParameterError
from oocgbm.params import PARAMETERS, Params, canonical_name, canonical_names
from oocgbm.runtime.progress import log
from oocgbm_storage.remote.credentials import HIDDEN

_ROLES_OF_COLUMNS = ("label_column", "weight_column", "group_column", "ignore_column", "categorical_feature")
# Beside the parameters of its command. Some are not implemented, and must be refused where they would act.
_ALSO = {
    "train": ("output_model",),
    "predict": ("input_model", "output_result", "parser_config_file"),
    "save_binary": ("valid", "forcedbins_filename", "parser_config_file"),
}


def parse_config(words: Sequence[str]) -> Params:
    settings = read_settings(words)
    task = _parse([setting for setting in settings if canonical_name(setting.spelling) == "task"]).task
    settings = [setting for setting in settings if _concerns(task, canonical_name(setting.spelling))]
    params = _parse(settings).updated({"task": task})
    for name in ("data", "input_model") if task == "predict" else ("data",):
        if not getattr(params, name):
            raise ParameterError(f"task={task} needs {name}=FILE, in the config file or on the command line")
    if task == "predict" and not (params.id_column or params.keep_columns):
        # The model knows its columns, and the data to predict need not have the others.
        params = Params.parse({name: value for name, value in params.settings.items() if name not in _ROLES_OF_COLUMNS})
    return params


def _concerns(task: str, name: str | None) -> bool:
    if name in (None, "config", "data", *_ALSO[task]):  # an unknown name is warned of
        return True
    if name not in PARAMETERS:
        # LightGBM's command line reads `machines` only with several machines, which is refused.
        return task == "train" and name != "machines"
    return COMMANDS[TASKS[task]].takes(name)


def _parse(settings: list[Setting]) -> Params:
    """The command line wins, then the first of a spelling, and then the best spelling. No value means the default."""
    first: dict[str, Setting] = {}
    overridden = {canonical_name(setting.spelling) for setting in settings if setting.place == COMMAND_LINE} - {None}
    for setting in settings:
        if setting.place != COMMAND_LINE and canonical_name(setting.spelling) in overridden:
            continue
        if first.setdefault(setting.spelling, setting).value != setting.value:
            log.warning("%s %s is ignored, because it is set earlier", _shown(setting), setting.place)
    try:
        values = canonical_names({spelling: setting.value for spelling, setting in first.items()})
        return Params.parse({name: value for name, value in values.items() if value != ""})
    except ParameterError as error:
        for spelling, value, place in first.values():
            if str(error).startswith(f"{canonical_name(spelling)}={value}") and place != COMMAND_LINE:
                error.add_note(f"It is set {place}")
                break
        raise


def _shown(setting: Setting) -> str:
    is_public = canonical_name(setting.spelling) not in (None, "storage_options")
    return f"{setting.spelling}={setting.value if is_public else HIDDEN}"
