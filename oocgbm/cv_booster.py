"""The boosters of a cross-validation, behind LightGBM's `CVBooster` interface."""

import functools
import json
import operator
import os
from collections.abc import Callable
from typing import Any, Self

from oocgbm.booster import Booster, state_of
from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.files.origins import NO_ORIGINS, origins_of_files
from oocgbm.files.output import model_output
from oocgbm.params import Params
from oocgbm_storage.locations import to_location


class CVBooster:
    """The models of `cv`: `boosters` has a `Booster` for each fold. Calling a Booster method here calls it on each.

    Such a call returns a list. `report` says how the run went. `model_file` is a saved CVBooster, ours or LightGBM's.
    """

    # Early stopping ignores the results that have this name.
    _train_data_name = "train"

    def __init__(self, model_file: str | os.PathLike[str] | None = None) -> None:
        self.boosters: list[Booster] = []
        self.best_iteration = -1
        self.report: dict[str, Any] = {}
        if model_file is not None:
            path = to_location(model_file)
            self._load(path.read_bytes(), str(path))
            for booster in self.boosters:
                state_of(booster).origins = origins_of_files(path).replaceable()

    def __getattr__(self, name: str) -> Callable[..., list[Any]]:
        if name.startswith("_") or not callable(getattr(Booster, name, None)):
            raise AttributeError(f"CVBooster has no attribute {name!r}; each fold's Booster is in `boosters`")
        return lambda *args, **options: [getattr(booster, name)(*args, **options) for booster in self.boosters]

    def model_from_string(self, model_str: str) -> Self:
        self._load(model_str, "model_str")
        return self

    def model_to_string(
        self, num_iteration: int | None = None, start_iteration: int = 0, importance_type: str | None = None
    ) -> str:
        """Return JSON that holds each fold's model text, as LightGBM writes it."""
        texts = [booster.model_to_string(num_iteration, start_iteration, importance_type) for booster in self.boosters]
        return json.dumps({"boosters": texts, "best_iteration": self.best_iteration})

    def save_model(
        self,
        filename: str | os.PathLike[str],
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: str | None = None,
    ) -> Self:
        """Write the JSON of `model_to_string`, with every fold's model. The file is replaced whole or not at all."""
        origins = functools.reduce(operator.or_, (state_of(booster).origins for booster in self.boosters), NO_ORIGINS)
        params = state_of(self.boosters[0]).params if self.boosters else Params.parse()
        with model_output(locate(filename, params), origins, params) as path:
            path.write_text(self.model_to_string(num_iteration, start_iteration, importance_type), encoding="utf-8")
        return self

    def _load(self, text: str | bytes, subject: str) -> None:
        try:
            saved = json.loads(text)
        except (ValueError, RecursionError):
            saved = None
        match saved:
            case {"boosters": [*texts], "best_iteration": int(best)} if all(isinstance(text, str) for text in texts):
                self.boosters, self.best_iteration = [Booster(model_str=text) for text in texts], best
            case _:
                raise InputError(f"{subject} is not a saved CVBooster, which is JSON with boosters and best_iteration")
