"""A run for each objective and tree option, on a table whose bins are LightGBM's."""

import numpy as np

FEATURES = 40
MULTICLASS = {"objective": "multiclassova", "num_class": 3}
DIRECTIONS = [-1, 1, -1, 1] + [0] * (FEATURES - 4)
FACTORS = [0.2, 0, 1, 3, 1] + [1.5] * (FEATURES - 5)
SETS = [[0, 1], [1, 2, 3], list(range(4, 20))]

QUANTISED = {"use_quantized_grad": True}
DART = {"boosting": "dart", "drop_rate": 0.6, "skip_drop": 0.0}

# LightGBM grows the same trees with these.
EXACT_OPTIONS = {
    "l1": {"objective": "l1"},
    "huber": {"objective": "huber", "alpha": 0.7},
    "fair": {"objective": "fair", "fair_c": 1.5},
    "quantile": {"objective": "quantile", "alpha": 0.3},
    "mape": {"objective": "mape"},
    "poisson": {"objective": "poisson", "poisson_max_delta_step": 0.5},
    "gamma": {"objective": "gamma"},
    "tweedie": {"objective": "tweedie", "tweedie_variance_power": 1.3},
    "cross_entropy": {"objective": "cross_entropy"},
    "intensity": {"objective": "cross_entropy_lambda"},
    "roots": {"reg_sqrt": True},
    "mape of roots": {"objective": "mape", "reg_sqrt": True},
    "quantile of roots": {"objective": "quantile", "alpha": 0.3, "reg_sqrt": True},
    "huber, which takes no roots": {"objective": "huber", "reg_sqrt": True},
    "multiclassova": MULTICLASS | {"sigmoid": 0.8},
    "is_unbalance": {"objective": "binary", "is_unbalance": True},
    "unbalanced classes": MULTICLASS | {"is_unbalance": True},
    "scale_pos_weight": {"objective": "binary", "scale_pos_weight": 2.5},
    "monotone": {"monotone_constraints": DIRECTIONS},
    "monotone, smoothed": {"monotone_constraints": DIRECTIONS, "monotone_penalty": 1.5, "path_smooth": 9},
    "interactions": {"interaction_constraints": SETS},
    "gain factors": {
        "feature_contri": FACTORS,
        "min_gain_to_split": 0.5,
        "monotone_constraints": DIRECTIONS,
        "monotone_penalty": 0.5,
    },
    "dart": DART,
    "dart of classes": DART | MULTICLASS | {"xgboost_dart_mode": True},
    "dart of medians": DART | {"objective": "l1"},
    "forest": {"boosting": "rf", "feature_fraction": 0.6, "objective": "binary"},
    "forest of medians": {"boosting": "rf", "feature_fraction": 0.6, "objective": "l1"},
}
# These draw at random, and the draws are not LightGBM's.
RANDOM_OPTIONS = {
    "goss": {"data_sample_strategy": "goss", "learning_rate": 0.5, "objective": "binary"},
    "goss of classes": {"boosting": "goss", "learning_rate": 0.5, "objective": "multiclass", "num_class": 3},
    "balanced bagging": {"objective": "binary", "bagging_freq": 2, "neg_bagging_fraction": 0.4},
    "by node": {"feature_fraction_bynode": 0.3, "feature_fraction": 0.8},
    "by node, interactions": {"feature_fraction_bynode": 0.2, "interaction_constraints": SETS},
    "extra trees": {"extra_trees": True, "categorical_feature": "2,5"},
    "quantised": QUANTISED | {"objective": "binary"},
    "quantised goss, renewed": QUANTISED | {"boosting": "goss", "learning_rate": 0.5, "quant_train_renew_leaf": True},
    "quantised classes": QUANTISED | MULTICLASS | {"num_grad_quant_bins": 40, "bagging_freq": 1, "subsample": 0.7},
    "bagged forest": MULTICLASS | {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.6},
    "bagged quantile": {"objective": "quantile", "bagging_freq": 1, "bagging_fraction": 0.6},
}
OPTIONS = EXACT_OPTIONS | RANDOM_OPTIONS


def table_for(params, rows, seed=0):
    """Whole-number features, and labels that suit the objective. Labels and weights are exact in float32."""
    random = np.random.default_rng(seed)
    X = random.integers(0, [12, 9, 7, 30, 3, 4] + [20] * (FEATURES - 6), (rows, FEATURES)).astype(float)
    signal = np.sin(X[:, 0] / 2) + X[:, 1] * X[:, 3] / 150 - np.abs(X[:, 2] - 3) / 3 + X[:, 4:9] @ np.full(5, 0.04)
    signal += random.normal(0, 0.5, rows) - 1.2
    X[random.random(rows) < 0.1, 1] = np.nan
    objective = str(params.get("objective"))
    if objective == "binary":
        y = signal > 0.7
    elif objective.startswith("multiclass"):
        y = np.searchsorted([-0.3, 1.0], signal)
    elif objective.startswith("cross_entropy"):
        y = 1 / (1 + np.exp(-signal))
    elif objective in ("poisson", "tweedie"):
        y = random.poisson(np.exp(signal / 2))
    else:
        y = np.exp(signal) if objective in ("gamma", "mape") else signal
    return X, y.astype(np.float32), random.uniform(0.3, 3, rows).astype(np.float32)
