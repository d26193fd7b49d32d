"""A model together with its parameters: the one object that a `Booster` and the run that trains it share."""

from collections.abc import Callable, Mapping
from typing import Any

from oocgbm.files.origins import NO_ORIGINS, Origins
from oocgbm.model import Model
from oocgbm.params import Params, canonical_name, canonical_names
from oocgbm.params.spellings import as_shown


class ModelState:
    """A model and its parameters. A session adds the trees and reads the parameters, and a Booster exposes both."""

    def __init__(self, model: Model, params: Params, origins: Origins = NO_ORIGINS) -> None:
        """`origins` are the model's source files. Saving must not overwrite them, or give wider access than they do."""
        self.model, self.params, self.origins = model, params, origins
        self.shown_params: dict[str, Any] = dict(params.settings)
        """The dictionary that users see as `Booster.params`."""
        self.reset_names: set[str] = set()
        """The main names of the parameters that `update_params` has set."""
        self.report: dict[str, Any] = {}
        self.check_rounds: Callable[[], None] | None = None
        """A function that runs the self-check and raises if it fails. It is set only while a run calls user code."""

    def update_params(self, changes: Mapping[str, Any]) -> None:
        self.params = self.params.updated(changes)
        values = canonical_names(shown := as_shown(changes))
        # A parameter that was given under another alias must not go on showing its old value.
        aliases = {name: values[main] for name in self.shown_params if (main := canonical_name(name)) in values}
        self.shown_params.update(shown | aliases)
        self.reset_names.update(values)
