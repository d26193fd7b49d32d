"""The table of parameters.

Each field of `Table` declares one parameter, as `Role.NAME(default, kind of value, aliases)`. The docstring under it is
the help that users read. After a change, run scripts/write_parameter_reference.py.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
from dataclasses import dataclass
from typing import Any, Literal

from oocgbm.params import kinds
from oocgbm.params.declaration import Parameter, Role
from oocgbm.params.kinds import BOOLEAN, FRACTION, NON_NEGATIVE, PATH, POSITIVE, SEED, SIZE, integer, one_of, or_auto
from oocgbm_storage.remote.credentials import StorageOptions


@dataclass(frozen=True)
class Table:
    """Declares each parameter as a field, with its default and help. Its subclass `Params` parses users' values."""

    objective: str = Role.OBJECTIVE("regression", kinds.OBJECTIVE, "objective_type app application loss")
    """The loss that training lowers. In Python it may also be a function."""
    num_class: int = Role.OBJECTIVE(1, integer(1, 2**31 - 1), "num_classes")
    """The number of classes, for the multiclass objectives."""
    boost_from_average: bool = Role.OBJECTIVE(True, BOOLEAN)
    """Start from the best constant score instead of 0."""
    sigmoid: float = Role.OBJECTIVE(1.0, POSITIVE)
    """The slope of the sigmoid in the objectives binary, multiclassova and lambdarank."""
    is_unbalance: bool = Role.OBJECTIVE(False, BOOLEAN, "unbalance unbalanced_sets")
    """Give the rarer class more weight, in the objectives binary and multiclassova."""
    scale_pos_weight: float = Role.OBJECTIVE(1.0, POSITIVE)
    """The weight of the positive class, in the objectives binary and multiclassova."""
    reg_sqrt: bool = Role.OBJECTIVE(False, BOOLEAN)
    """Fit the square root of the label, and predict the square, in regression, l1, fair, quantile and mape."""
    alpha: float = Role.OBJECTIVE(0.9, POSITIVE)
    """The quantile that objective=quantile fits, or the residual at which the huber loss turns linear."""
    fair_c: float = Role.OBJECTIVE(1.0, POSITIVE)
    """The residual around which objective=fair turns from a squared loss into an absolute one."""
    poisson_max_delta_step: float = Role.OBJECTIVE(0.7, POSITIVE)
    """A larger value makes objective=poisson take smaller steps."""
    tweedie_variance_power: float = Role.OBJECTIVE(1.5, kinds.TWEEDIE_POWER)
    """The power of objective=tweedie. At 1 the loss is poisson's, and towards 2 it nears gamma's."""
    lambdarank_truncation_level: int = Role.OBJECTIVE(30, integer(1))
    """lambdarank compares two rows of a query only if one of them ranks among this many highest scores."""
    lambdarank_norm: bool = Role.OBJECTIVE(True, BOOLEAN)
    """Normalise lambdarank's gradients, so that large queries do not outweigh small ones."""
    label_gain: tuple[float, ...] = Role.OBJECTIVE((), kinds.NUMBERS)
    """The gain of each relevance label 0, 1, ... in ranking. By default it is 2^label - 1."""
    lambdarank_position_bias_regularization: float = Role.OBJECTIVE(0.0, NON_NEGATIVE)
    """The L2 penalty on the bias that lambdarank learns for each position, if the rows have positions."""
    objective_seed: int = Role.OBJECTIVE(5, SEED)
    """The seed for the draws of objective=rank_xendcg."""

    boosting: str = Role.BOOSTING("gbdt", kinds.BOOSTING, "boosting_type boost")
    """gbdt fits each tree to the errors so far, and dart to those of only some trees. rf is a random forest."""
    num_iterations: int = Role.BOOSTING(
        100,
        integer(1),
        "num_iteration n_iter num_tree num_trees num_round num_rounds nrounds num_boost_round n_estimators max_iter",
    )
    """The number of boosting rounds."""
    learning_rate: float = Role.BOOSTING(0.1, POSITIVE, "shrinkage_rate eta")
    """Each new tree's leaf values are multiplied by this."""
    num_leaves: int = Role.BOOSTING(31, integer(2, 131072), "num_leaf max_leaves max_leaf max_leaf_nodes")
    """The most leaves that a tree may have."""
    max_depth: int = Role.BOOSTING(-1, integer())
    """The greatest depth that a tree may have. 0 or less sets no limit."""
    min_data_in_leaf: int = Role.BOOSTING(
        20, integer(0), "min_data_per_leaf min_data min_child_samples min_samples_leaf"
    )
    """The fewest rows that a leaf may have. The count is estimated from the hessians."""
    min_sum_hessian_in_leaf: float = Role.BOOSTING(
        1e-3, NON_NEGATIVE, "min_sum_hessian_per_leaf min_sum_hessian min_hessian min_child_weight"
    )
    """The least sum of hessians that a leaf may have."""
    lambda_l1: float = Role.BOOSTING(0.0, NON_NEGATIVE, "reg_alpha l1_regularization")
    """The L1 penalty on leaf values."""
    lambda_l2: float = Role.BOOSTING(0.0, NON_NEGATIVE, "reg_lambda lambda l2_regularization")
    """The L2 penalty on leaf values."""
    min_gain_to_split: float = Role.BOOSTING(0.0, NON_NEGATIVE, "min_split_gain")
    """A split must gain more than this."""
    max_delta_step: float = Role.BOOSTING(0.0, kinds.NUMBER, "max_tree_output max_leaf_output")
    """The limit on the size of a leaf value, before learning_rate applies. 0 sets no limit."""
    path_smooth: float = Role.BOOSTING(0.0, NON_NEGATIVE)
    """A larger value pulls the value of a leaf with few rows further towards its parent's value."""
    max_cat_to_onehot: int = Role.BOOSTING(4, integer(1))
    """A categorical feature with at most this many bins is split into one category and the rest."""
    max_cat_threshold: int = Role.BOOSTING(32, integer(1))
    """The most categories that a split may send to the left."""
    min_data_per_group: int = Role.BOOSTING(100, integer(1))
    """The search for a categorical split adds categories to one side, and tries a split once per this many rows."""
    cat_smooth: float = Role.BOOSTING(10.0, NON_NEGATIVE)
    """A larger value gives categories with few rows less influence on a split."""
    cat_l2: float = Role.BOOSTING(10.0, NON_NEGATIVE)
    """An extra L2 penalty for splits on a categorical feature that has more bins than max_cat_to_onehot."""
    monotone_constraints: tuple[int, ...] = Role.BOOSTING((), kinds.DIRECTIONS, "mc monotone_constraint monotonic_cst")
    """For each feature, 1 if the score may only rise with it, -1 if it may only fall, and otherwise 0."""
    monotone_constraints_method: str = Role.BOOSTING(
        "basic", one_of("basic", "intermediate", "advanced"), "monotone_constraining_method mc_method"
    )
    """How monotone_constraints are enforced. Only basic is implemented."""
    monotone_penalty: float = Role.BOOSTING(0.0, NON_NEGATIVE, "monotone_splits_penalty ms_penalty mc_penalty")
    """Forbid splits on features with a monotone constraint in about this many top levels of each tree."""
    interaction_constraints: tuple[tuple[Any, ...], ...] = Role.BOOSTING((), kinds.FEATURE_SETS)
    """The features on any path from the root to a leaf must all be in one of these sets."""
    feature_contri: tuple[float, ...] = Role.BOOSTING((), kinds.NUMBERS, "feature_contrib fc fp feature_penalty")
    """For each feature, a factor on the gains of its splits. With 0 or less, the search never chooses the feature."""
    forcedsplits_filename: str | None = Role.BOOSTING(
        None, PATH, "fs forced_splits_filename forced_splits_file forced_splits"
    )
    """A JSON file of the splits with which every tree starts."""
    feature_pre_filter: bool = Role.BOOSTING(True, BOOLEAN)
    """Skip the features on which no split could meet min_data_in_leaf."""
    use_quantized_grad: bool = Role.BOOSTING(False, BOOLEAN)
    """Round each round's gradients and hessians to a few levels, as LightGBM does."""
    num_grad_quant_bins: int = Role.BOOSTING(4, integer(2, 1 << 15))
    """The number of steps between the lowest and the highest level of use_quantized_grad."""
    stochastic_rounding: bool = Role.BOOSTING(True, BOOLEAN)
    """Let use_quantized_grad round up or down at random, without bias, instead of to the nearest level."""
    quant_train_renew_leaf: bool = Role.BOOSTING(False, BOOLEAN)
    """Under use_quantized_grad, compute the leaves' values from the gradients as they were before rounding."""

    data_sample_strategy: str = Role.SAMPLING("bagging", one_of("bagging", "goss"))
    """How a round's rows are sampled. bagging gives all the same chance, and goss favours large gradients."""
    bagging_fraction: float = Role.SAMPLING(1.0, FRACTION, "sub_row subsample bagging")
    """The share of the rows that bagging samples to train on. It has no effect without bagging_freq."""
    pos_bagging_fraction: float = Role.SAMPLING(1.0, FRACTION, "pos_sub_row pos_subsample pos_bagging")
    """The share of the positive rows that bagging samples, with objective=binary and bagging_freq."""
    neg_bagging_fraction: float = Role.SAMPLING(1.0, FRACTION, "neg_sub_row neg_subsample neg_bagging")
    """The share of the negative rows that bagging samples, with objective=binary and bagging_freq."""
    bagging_freq: int = Role.SAMPLING(0, integer(), "subsample_freq")
    """Bagging draws a new sample of rows once in this many rounds. 0 turns bagging off."""
    bagging_by_query: bool = Role.SAMPLING(False, BOOLEAN)
    """Let bagging draw whole queries instead of rows."""
    top_rate: float = Role.SAMPLING(0.2, kinds.SHARE)
    """goss keeps this share of the rows, those with the largest gradients."""
    other_rate: float = Role.SAMPLING(0.1, kinds.SHARE)
    """goss draws this share of all the rows at random, from those that top_rate did not keep."""
    feature_fraction: float = Role.SAMPLING(1.0, FRACTION, "sub_feature colsample_bytree")
    """The share of the features that each tree may use."""
    feature_fraction_bynode: float = Role.SAMPLING(1.0, FRACTION, "sub_feature_bynode colsample_bynode")
    """The share of a tree's features that each node may use."""
    extra_trees: bool = Role.SAMPLING(False, BOOLEAN, "extra_tree")
    """In each node, try only one random threshold for each feature."""
    drop_rate: float = Role.SAMPLING(0.1, kinds.SHARE, "rate_drop")
    """The share of the earlier rounds that boosting=dart drops while it grows a new one."""
    max_drop: int = Role.SAMPLING(50, integer())
    """The most rounds that dart drops at once. A negative number sets no limit, and 0 acts as 1."""
    skip_drop: float = Role.SAMPLING(0.5, kinds.SHARE)
    """The chance that a round of dart drops nothing."""
    uniform_drop: bool = Role.SAMPLING(False, BOOLEAN)
    """Give every round the same chance to be dropped by dart, instead of one that follows its weight."""
    xgboost_dart_mode: bool = Role.SAMPLING(False, BOOLEAN)
    """Let dart weigh the new and the dropped trees as XGBoost does."""
    seed: int | None = Role.SAMPLING(None, SEED, "random_seed random_state")
    """The seed from which bagging_seed and the other seeds are derived, unless they are given."""
    bagging_seed: int = Role.SAMPLING(3, SEED, "bagging_fraction_seed")
    """The seed for the rows that bagging and goss draw, and for stochastic_rounding."""
    feature_fraction_seed: int = Role.SAMPLING(2, SEED)
    """The seed for the features that each tree and each node may use."""
    drop_seed: int = Role.SAMPLING(4, SEED)
    """The seed for the rounds that dart drops."""
    extra_seed: int = Role.SAMPLING(6, SEED)
    """The seed for the thresholds that extra_trees draws."""

    look_ahead: bool | None = Role.SCANS(None, or_auto(BOOLEAN))
    """Save scans by guessing each tree from a few features in memory, then checking it. The trees do not change."""
    working_set_features: int | float | Literal["auto"] | None = Role.SCANS(None, kinds.WORKING_SET)
    """Grow trees on only this many features, which stay in memory. auto takes what fits. This changes the model."""
    working_set_rows: int | float | Literal["auto"] | None = Role.SCANS(None, kinds.WORKING_SET)
    """Grow trees on a sample of this many rows, which stays in memory. auto takes what fits. This changes the model."""
    working_set_refresh: int | None = Role.SCANS(None, or_auto(integer(1)))
    """The rounds between the scans that choose a new working set. auto reads far less, and is 25 for rows."""
    working_set_keep: str = Role.SCANS("", kinds.COLUMNS)
    """The features that are always in the working set, beside those that are chosen, such as age and sex."""

    rows: str | None = Role.ROWS(None, kinds.ROWS)
    """Train on or predict these rows only, counted from 0. By default all the rows are used."""
    valid_rows: str | None = Role.ROWS(None, kinds.ROWS)
    """Validate on these rows of the training data. Unless rows is given, training uses all the others."""
    allow_overlap: bool = Role.ROWS(False, BOOLEAN)
    """Allow valid_rows to overlap the training rows, and a fold to train and be tested on rows of the same query."""
    row_numbers: str | None = Role.ROWS(None, one_of("input", "stored"))
    """If binning skipped bad rows: input counts them in row numbers and predictions, and stored leaves them out."""

    valid: tuple[str, ...] = Role.EVALUATION(
        (), kinds.PATHS, "test valid_data valid_data_file test_data test_data_file valid_filenames"
    )
    """The stores or files to validate on, on the command line."""
    metric: tuple[str, ...] = Role.EVALUATION((), kinds.METRICS, "metrics metric_types")
    """The metrics to compute. By default it is the objective's own loss."""
    metric_freq: int = Role.EVALUATION(1, integer(1), "output_freq")
    """On the command line, print the metrics once in this many rounds."""
    is_provide_training_metric: bool = Role.EVALUATION(
        False, BOOLEAN, "training_metric is_training_metric train_metric"
    )
    """Compute the metrics on the training data too."""
    multi_error_top_k: int = Role.EVALUATION(1, integer(1))
    """The metric multi_error counts a row as right if its class is among this many likeliest ones."""
    eval_at: tuple[int, ...] = Role.EVALUATION(
        (1, 2, 3, 4, 5), kinds.POSITIONS, "ndcg_eval_at ndcg_at map_eval_at map_at"
    )
    """The metrics ndcg and map are computed on this many top rows of each query, once for each number."""
    auc_mu_weights: tuple[float, ...] = Role.EVALUATION((), kinds.NUMBERS)
    """The matrix, row by row, of what mistaking one class for another costs in auc_mu. By default each costs 1."""
    early_stopping_round: int = Role.EVALUATION(0, integer(), "early_stopping_rounds early_stopping n_iter_no_change")
    """Stop when a validation metric has not improved for this many rounds. 0 never stops early."""
    early_stopping_min_delta: float = Role.EVALUATION(0.0, NON_NEGATIVE)
    """Early stopping counts only an improvement that is larger than this."""
    first_metric_only: bool = Role.EVALUATION(False, BOOLEAN)
    """Let only the first metric decide when to stop early."""
    saved_feature_importance_type: int = Role.EVALUATION(0, integer(0, 1))
    """The model file ranks features by their number of splits (0) or by their gain (1)."""
    report: str | None = Role.EVALUATION(None, PATH)
    """Write a JSON summary of the run to this file."""

    nfold: int = Role.FOLDS(5, integer(2, 2**15 - 1))
    """The number of folds."""
    stratified: bool = Role.FOLDS(True, BOOLEAN)
    """Give each fold the same share of each class, or of the events in survival. It has no effect on regression."""
    shuffle: bool = Role.FOLDS(True, BOOLEAN)
    """Draw the folds at random, instead of cutting the rows in order."""
    fold_file: str | None = Role.FOLDS(None, PATH)
    """A file that gives each row's fold, one to a line. Rows with -1 are never held out."""
    group_file: str | None = Role.FOLDS(None, PATH)
    """A file with an id for each row, such as its customer, one to a line. Rows with the same id stay in one fold."""
    fold_column: str = Role.FOLDS("", kinds.COLUMN)
    """A kept column whose values are the folds of cv. Rows with -1 are never held out. It is never a feature."""
    fold_group: str = Role.FOLDS("", kinds.COLUMN)
    """A kept column, such as the family, whose equal values stay in one fold of cv. It is never a feature."""
    oof: str | None = Role.FOLDS(None, PATH)
    """Write each row's out-of-fold prediction to this file, with its id, as `oocgbm predict` would."""

    labels: str = Role.MANY("", kinds.COLUMNS)
    """Kept columns, with a model for each. A row that has no value for a label is left out of that model only."""
    grid: str | None = Role.MANY(None, PATH)
    """A TOML or JSON file of parameters, in which a list gives the values to try. Every combination is trained."""

    input_model: str | None = Role.LONG_RUNS(None, PATH, "model_in model_input")
    """A model file. Training continues it, `bin` makes its thresholds bin edges, and the other tasks apply it."""
    checkpoint_dir: str | None = Role.LONG_RUNS(None, PATH)
    """Write checkpoints to this folder. Running the same command again resumes from the latest one."""
    checkpoint_interval: float = Role.LONG_RUNS(60.0, kinds.DURATION)
    """The time between checkpoints. 0 writes one after every round."""
    time_limit: float | None = Role.LONG_RUNS(None, kinds.DURATION)
    """Before this much time has passed, write a checkpoint and the model so far, and stop."""

    header: bool | None = Role.TEXT(None, or_auto(BOOLEAN), "has_header")
    """Whether a text file starts with a line of column names."""
    delimiter: str | None = Role.TEXT(None, or_auto(kinds.DELIMITER))
    """The character that separates the fields."""
    decimal: str | None = Role.TEXT(None, or_auto(kinds.DECIMAL))
    """The decimal mark in text files. With point, commas separate thousands, and with comma, points do."""
    date_order: str | None = Role.TEXT(None, or_auto(one_of("dmy", "mdy", "ymd")))
    """The order of day, month and year in a date such as 01/02/2020."""
    encoding: str | None = Role.TEXT(None, or_auto(kinds.ENCODING))
    """The encoding of text files. auto reads UTF-8, UTF-16 and UTF-32."""
    skip_lines: int = Role.TEXT(0, integer(0, 100000))
    """The number of lines to skip above the table, in each file."""
    totals_row: str = Role.TEXT("error", one_of("error", "skip", "keep"))
    """What to do if a file's last row holds totals of the others. skip leaves it out, and keep reads it as data."""
    missing_values: tuple[str, ...] = Role.TEXT((), kinds.WORDS)
    """Further numbers or words to read as missing values, such as -999. They apply to every format."""

    label_column: str = Role.COLUMNS("", kinds.COLUMN, "label")
    """The column of labels. By default it is a file's first column."""
    weight_column: str = Role.COLUMNS("", kinds.COLUMN, "weight")
    """The column of row weights, or none for no weights. A column number does not count the label's column."""
    ignore_column: str = Role.COLUMNS("", kinds.COLUMNS, "ignore_feature blacklist")
    """The columns to leave out of training. Column numbers do not count the label's column."""
    use_columns: str = Role.COLUMNS("", kinds.COLUMNS)
    """The only columns to train on; all other features are ignored. Column numbers do not count the label's column."""
    categorical_feature: str = Role.COLUMNS(
        "", kinds.COLUMNS_OR_AUTO, "cat_feature categorical_column cat_column categorical_features"
    )
    """The columns to treat as categorical, besides text columns. Column numbers do not count the label's column."""
    group_column: str = Role.COLUMNS("", kinds.COLUMN, "group group_id query_column query query_id")
    """The column of query ids, for ranking. A column number does not count the label's column."""
    repeated_query_ids: str = Role.COLUMNS("error", one_of("error", "new"))
    """What to do if the rows with one query id are not consecutive. new makes each run of them a separate query."""
    init_score_column: str = Role.COLUMNS("", kinds.COLUMNS)
    """The columns of initial scores, one for each class, or none for no initial scores."""
    event_column: str = Role.COLUMNS("", kinds.COLUMN)
    """For objective=cox, whose label is a time: the column with 1 for an event and 0 for a censored time, or none."""
    id_column: str = Role.COLUMNS("", kinds.COLUMN)
    """A column that is kept unbinned, and written beside each row's prediction."""
    keep_columns: str = Role.COLUMNS("", kinds.COLUMNS)
    """Columns that the store keeps unbinned, so that a later run can use them as labels, weights or to choose rows."""
    transposed: bool = Role.COLUMNS(False, BOOLEAN)
    """The files have a feature on each line, and a sample in each column."""
    join: tuple[str, ...] = Role.COLUMNS((), kinds.PATHS)
    """Tables whose columns, such as labels and covariates, are added to the rows with the same id, in any row order."""
    check_strands: bool = Role.COLUMNS(True, BOOLEAN)
    """Refuse a later cohort in which the frequency of an A/T or C/G variant, or an indel, says that it is turned."""
    bad_rows: str = Role.COLUMNS("error", one_of("error", "skip", "missing"))
    """What to do with a row that cannot be read. skip drops it, and missing reads its bad fields as missing values."""
    missing_label: str = Role.COLUMNS("error", one_of("error", "skip"))
    """What to do with a row that has no label. skip drops it."""

    max_bin: int = Role.BINNING(255, integer(2, 65535), "max_bins")
    """The most bins that a feature may have. With up to 16 a value takes half a byte, and with up to 256 one byte."""
    max_bin_by_feature: tuple[int, ...] = Role.BINNING((), kinds.BIN_COUNTS)
    """A value of max_bin for each feature, in the order of the features."""
    forcedbins_filename: str | None = Role.BINNING(None, PATH)
    """A JSON file of bin edges that some features must have."""
    min_data_in_bin: int = Role.BINNING(3, integer(1))
    """The fewest sampled rows that a bin may hold."""
    bin_construct_sample_cnt: int = Role.BINNING(200000, integer(1), "subsample_for_bin")
    """The number of rows that are sampled to place the bin edges."""
    use_missing: bool = Role.BINNING(True, BOOLEAN)
    """Give missing values a bin of their own, instead of reading them as 0."""
    zero_as_missing: bool = Role.BINNING(False, BOOLEAN)
    """Treat 0 as a missing value too. This includes the absent entries of sparse data."""
    data_random_seed: int = Role.BINNING(1, SEED, "data_seed")
    """The seed for the sample of rows that places the bin edges."""

    reference: str | None = Role.STORE(None, PATH)
    """An existing store whose bin edges to reuse. A store for validation needs those of the training store."""
    chunk_rows: int | None = Role.STORE(None, or_auto(integer(1)))
    """The number of rows in a tile, which is one file of the store. It is rounded up as the format needs."""
    chunk_features: int | None = Role.STORE(None, or_auto(integer(1)))
    """The number of dense features of one width in a tile, which is one file of the store."""
    overwrite: bool = Role.STORE(False, BOOLEAN)
    """Replace the store if it exists already."""
    append: Literal["rows", "columns"] | None = Role.STORE(None, kinds.APPEND)
    """Add the input to an existing store, as more rows or as more columns."""
    new_bins: bool | None = Role.STORE(None, or_auto(BOOLEAN))
    """Add bins for the new values in appended rows. auto does so unless the store was binned with a reference."""

    predict_raw_score: bool = Role.PREDICTION(False, BOOLEAN, "is_predict_raw_score predict_rawscore raw_score")
    """Predict raw scores, before the sigmoid or softmax."""
    predict_leaf_index: bool = Role.PREDICTION(False, BOOLEAN, "is_predict_leaf_index leaf_index")
    """Predict the leaf that each row reaches in each tree."""
    predict_contrib: bool = Role.PREDICTION(False, BOOLEAN, "is_predict_contrib contrib")
    """Predict each feature's SHAP value, followed by the expected score."""
    predict_disable_shape_check: bool = Role.PREDICTION(False, BOOLEAN)
    """Accept data with more or fewer columns than the model has features."""
    absent_columns: str = Role.PREDICTION("error", one_of("error", "missing"))
    """What to do if a table lacks a feature. missing reads it as missing, or as its commonest value if it never was."""
    start_iteration_predict: int = Role.PREDICTION(0, integer())
    """The first round to predict with, counted from 0."""
    num_iteration_predict: int = Role.PREDICTION(-1, integer())
    """The number of rounds to predict with. 0 or less uses them all."""
    pred_early_stop: bool = Role.PREDICTION(False, BOOLEAN)
    """In classification and ranking, skip a row's remaining trees once it is as sure as pred_early_stop_margin asks."""
    pred_early_stop_freq: int = Role.PREDICTION(10, integer(1))
    """pred_early_stop checks once in this many rounds which rows can skip their remaining trees."""
    pred_early_stop_margin: float = Role.PREDICTION(10.0, NON_NEGATIVE)
    """pred_early_stop stops a row once twice its absolute raw score, or its best class's lead, exceeds this."""

    pcie_rate: float | None = Role.RATES(None, POSITIVE)
    """The rate from RAM to the GPU, in GB/s."""
    read_rate: float | None = Role.RATES(None, POSITIVE)
    """The rate at which the store's disk is read, in GB/s."""
    kernel_rate: float | None = Role.RATES(None, POSITIVE)
    """The rate at which the histogram kernel consumes bins, in GB/s."""

    device_type: str = Role.MACHINE("auto", one_of("auto", "cpu", "gpu", "cuda", "opencl"), "device")
    """The device to compute on. gpu takes CUDA, or else an OpenCL GPU. auto does too, and takes the CPU without one."""
    gpu_platform_id: int = Role.MACHINE(-1, integer(-1))
    """The OpenCL platform. With -1, `gpu_device_id` counts the devices of all platforms, GPUs first."""
    gpu_device_id: tuple[int, ...] = Role.MACHINE((0,), kinds.GPU_IDS)
    """The GPU to use. A list starts a worker for each GPU."""
    gpu_memory: int | None = Role.MACHINE(None, or_auto(SIZE))
    """The GPU memory that a run may use, beyond the CUDA context. auto takes most of what is free."""
    host_memory: int | None = Role.MACHINE(None, or_auto(SIZE))
    """The RAM that a run may use, beyond Python and its libraries. auto takes most of what is free."""
    num_threads: int = Role.MACHINE(0, integer(), "num_thread nthread nthreads n_jobs")
    """The number of CPU threads. 0 uses every core."""
    watchdog_timeout: float = Role.MACHINE(300.0, kinds.DURATION)
    """Report a step that has made no progress for this long. 0 turns the watchdog off."""
    watchdog_action: str = Role.MACHINE("warn", one_of("warn", "exit"))
    """What to do when a step exceeds watchdog_timeout. exit ends the process, so that a scheduler can restart it."""
    num_workers: int = Role.MACHINE(0, integer(0))
    """Start a local dask cluster of this many workers."""
    scheduler: str | None = Role.MACHINE(None, kinds.ADDRESS)
    """Use the dask cluster whose scheduler runs at this address."""
    tree_learner: str = Role.MACHINE(
        "auto",
        one_of("auto serial", "feature feature_parallel", "data data_parallel voting voting_parallel"),
        "tree tree_type tree_learner_type",
    )
    """Whether a cluster's workers divide the features (feature) or the rows (data). This does not change the trees."""
    worker_timeout: float = Role.MACHINE(60.0, kinds.DURATION)
    """Go on without a worker that has not answered for this long. With none left, wait ten times as long for one."""
    worker_keep_time: float = Role.MACHINE(600.0, kinds.DURATION)
    """How long a worker keeps its bins after a run, for the next run on the same store. 0 frees them at once."""
    scratch_dir: str | None = Role.MACHINE(None, kinds.LOCAL_PATH)
    """The folder for temporary stores and for data that outgrows RAM. By default it is the system's temporary one."""
    cache_dir: str | None = Role.MACHINE(None, kinds.LOCAL_PATH)
    """A folder in which later runs find the stores that training binned from files, and copies of remote stores."""
    cache_size: int | None = Role.MACHINE(None, or_auto(SIZE))
    """The most that cache_dir may hold. The least recently used stores are removed first."""
    storage_options: StorageOptions | None = Role.MACHINE(None, kinds.STORAGE_OPTIONS)  # noqa: RUF009 (it declares a field)
    """The options with which fsspec opens URLs, such as endpoint_url, key and secret."""
    direct_io: bool | None = Role.MACHINE(None, or_auto(BOOLEAN))
    """Read the store without the system's page cache. auto does so when the store outgrows RAM."""
    verbosity: int = Role.MACHINE(1, integer(), "verbose")
    """Below 0 only errors are logged. 0 adds warnings, 1 adds progress and 2 adds detail."""

    config: str | None = Role.TASK(None, PATH, "config_file")
    """A file of parameters, as key = value lines."""
    task: str = Role.TASK("train", kinds.TASK, "task_type")
    """What `oocgbm config=FILE` does. save_binary only bins the files that data and valid name."""
    data: str | None = Role.TASK(None, PATH, "train train_data train_data_file data_filename")
    """The file or store to train on, or to predict."""
    output_model: str = Role.TASK("LightGBM_model.txt", PATH, "model_output model_out")
    """The file to which task=train or task=refit writes the model."""
    refit_decay_rate: float = Role.TASK(0.9, kinds.SHARE)
    """The share of its value that each leaf keeps under task=refit."""
    output_result: str = Role.TASK(
        "LightGBM_predict_result.txt",
        PATH,
        "predict_result prediction_result predict_name prediction_name pred_name name_pred",
    )
    """The file to which task=predict writes the predictions."""
    snapshot_freq: int = Role.TASK(-1, integer(), "save_period")
    """Once in this many rounds, write the model so far to MODEL.snapshot_iter_N."""
    save_binary: bool = Role.TASK(False, BOOLEAN, "is_save_binary is_save_binary_file")
    """Keep the store that each data file is binned into, as FILE.bin."""


PARAMETERS: dict[str, Parameter] = {field.name: field.metadata["parameter"] for field in dataclasses.fields(Table)}
MANY_MODELS = ("labels", "grid")
# These keep one column for a purpose, beside `keep_columns`.
KEEPING_PARAMETERS = ("event_column", "fold_column", "fold_group")
# The parameters that give columns their roles.
COLUMN_PARAMETERS = (
    "label_column",
    "weight_column",
    "group_column",
    "init_score_column",
    "ignore_column",
    "categorical_feature",
    "id_column",
    "keep_columns",
    "use_columns",
    *KEEPING_PARAMETERS,
)
DART_PARAMETERS = ("drop_rate", "max_drop", "skip_drop", "uniform_drop", "xgboost_dart_mode", "drop_seed")
# These name files, so they are not recorded like other parameters. A store or a checkpoint has a hash, a model nothing.
FORCED_SPLITS = "forcedsplits_filename"
FORCED_BINS = "forcedbins_filename"
LISTS_OF_COLUMNS = tuple(name for name in PARAMETERS if PARAMETERS[name].kind in (kinds.COLUMNS, kinds.COLUMNS_OR_AUTO))


@functools.cache
def help_texts() -> dict[str, str]:
    """Return each parameter's help text, by name. Python discards docstrings of fields, so this reads the source."""
    table: Any = ast.parse(inspect.getsource(Table)).body[0]
    return {
        ast.unparse(field.target): " ".join(docstring.value.value.split())
        for field, docstring in itertools.pairwise(table.body)
        if isinstance(field, ast.AnnAssign)
    }
