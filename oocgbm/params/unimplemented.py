"""Lists LightGBM's parameters that oocgbm does not implement. Each is either accepted without effect or refused.

Each string in the lists is a parameter's name followed by its aliases.
"""

from typing import Any

from oocgbm.params.kinds import as_list, as_word

# These only tune how LightGBM computes, so they are accepted without effect.
INTERNAL = (
    "deterministic",
    "enable_bundle bundle is_enable_bundle",
    "force_col_wise",
    "force_row_wise",
    "gpu_use_dp",
    "histogram_pool_size hist_pool_size",
    "is_enable_sparse sparse is_sparse enable_sparse",
    "precise_float_parser",
    "two_round two_round_loading use_two_round_loading",
)

# These tune features that are themselves refused, such as linear trees. With those off, LightGBM ignores them too.
DORMANT = (
    "convert_model convert_model_file",
    "linear_lambda",
    "local_listen_port port local_port",
    "machine_list_filename mlist machine_list machine_list_file",
    "pre_partition is_pre_partition",
    "time_out",
    "top_k topk",
)

# These would change the result. Each is accepted only with the values given here, at which it does nothing.
REFUSED: dict[str, tuple[str, ...]] = {
    "cegb_penalty_feature_coupled": (),
    "cegb_penalty_feature_lazy": (),
    "cegb_penalty_split": ("0",),
    "cegb_tradeoff": ("1",),
    "convert_model_language": (),
    "gpu_device_id_list": (),
    "linear_tree linear_trees": ("false",),
    "machines nodes workers": (),
    "num_gpu": ("1",),
    "num_machines num_machine": ("1",),
    "parser_config_file": (),
}

NEUTRAL_VALUES = {entry.split()[0]: values for entry, values in REFUSED.items()}

BOOLEANS = (
    *("deterministic", "enable_bundle", "force_col_wise", "force_row_wise", "gpu_use_dp", "is_enable_sparse"),
    *("precise_float_parser", "two_round", "pre_partition"),
    *(name for name, values in NEUTRAL_VALUES.items() if "false" in values),
)

_FOR_GPUS = "for several GPUs, give gpu_device_id=0,1"
_FOR_MACHINES = "for several machines, start a dask cluster and give scheduler=ADDRESS"
ALTERNATIVES = {
    "gpu_device_id_list": _FOR_GPUS,
    "num_gpu": _FOR_GPUS,
    "machines": _FOR_MACHINES,
    "num_machines": _FOR_MACHINES,
}


def is_neutral(name: str, value: Any) -> bool:
    """Return whether `value` leaves the unimplemented parameter `name` switched off, so that it is safe to ignore."""
    neutral = {_meaning(word) for word in NEUTRAL_VALUES[name]}
    return all(_meaning(as_word(item)) in neutral for item in as_list(value))


def _meaning(word: str) -> float | str:
    try:
        return 0.0 if word in ("false", "-") else float(word)
    except ValueError:
        return word
