"""The `init_model` argument of `train` and `cv`, as the parameter `input_model`."""

import contextlib
import os
from collections.abc import Iterator
from typing import Protocol

from oocgbm.errors import ParameterError
from oocgbm.files.origins import NO_ORIGINS, stand_in
from oocgbm.params import Params
from oocgbm.runtime.resources import scratch_folder
from oocgbm_storage.scratch_stores import scratch_lease


class _Booster(Protocol):
    """Ours or LightGBM's."""

    def model_to_string(self) -> str: ...


InputModel = _Booster | str | os.PathLike[str]


@contextlib.contextmanager
def with_input_model(params: Params, model: InputModel | None) -> Iterator[Params]:
    """A Booster goes through a file, since binning on the way needs the model too, perhaps in other processes."""
    if model is not None and params.input_model:
        raise ParameterError("give init_model or the parameter input_model, not both")
    if model is None or isinstance(model, str | os.PathLike):
        yield params if model is None else params.updated({"input_model": model})
        return
    if not hasattr(model, "model_to_string"):
        raise TypeError(f"init_model must be a Booster or the path of a model, not {type(model).__name__}")
    with scratch_lease(scratch_folder(params)) as lease:
        # LightGBM's Booster does not know what it was made from.
        stand_in(lease, getattr(model, "_origins", NO_ORIGINS))
        path = lease.folder / "init_model.txt"
        path.write_bytes(model.model_to_string().encode())
        yield params.updated({"input_model": path})
