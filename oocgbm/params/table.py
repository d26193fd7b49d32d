"""The parameter table. A field of `Table` is a parameter; its metadata gives its aliases, values and help."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from oocgbm.params import kinds
from oocgbm.params.declaration import Parameter, Role, declarer
from oocgbm.params.kinds import BOOLEAN, FRACTION, NON_NEGATIVE, PATH, POSITIVE, SEED, SIZE, integer, or_auto
from oocgbm_storage.remote.credentials import StorageOptions

_objective = declarer(Role.OBJECTIVE)
_boosting = declarer(Role.BOOSTING)
_sampling = declarer(Role.SAMPLING)
_scans = declarer(Role.SCANS)
_rows = declarer(Role.ROWS)
_evaluation = declarer(Role.EVALUATION)
_folds = declarer(Role.FOLDS)
_long_runs = declarer(Role.LONG_RUNS)
_text = declarer(Role.TEXT)
_columns = declarer(Role.COLUMNS)
_binning = declarer(Role.BINNING)
_store = declarer(Role.STORE)
_prediction = declarer(Role.PREDICTION)
_rates = declarer(Role.RATES)
_machine = declarer(Role.MACHINE)
_task = declarer(Role.TASK)


@dataclass(frozen=True)
class Table:
    """A value for every parameter."""

    objective: str = _objective(
        "regression", kinds.OBJECTIVE, "The loss; in Python also a function.", "objective_type app application loss"
    )
    num_class: int = _objective(1, integer(1, 2**31 - 1), "Classes, for the multiclass objectives.", "num_classes")
    boost_from_average: bool = _objective(True, BOOLEAN, "Start from the best constant score instead of 0.")
    sigmoid: float = _objective(1.0, POSITIVE, "Slope of the sigmoid in binary, multiclassova and lambdarank.")
    is_unbalance: bool = _objective(
        False, BOOLEAN, "Weigh the rarer class up, in binary and multiclassova.", "unbalance unbalanced_sets"
    )
    scale_pos_weight: float = _objective(1.0, POSITIVE, "Weight of the positive class, in binary and multiclassova.")
    alpha: float = _objective(0.9, POSITIVE, "The quantile, or where huber turns linear.")
    fair_c: float = _objective(1.0, POSITIVE, "The scale of the fair loss.")
    poisson_max_delta_step: float = _objective(0.7, POSITIVE, "Damps the steps of poisson.")
    tweedie_variance_power: float = _objective(1.5, kinds.TWEEDIE_POWER, "From 1, as poisson, towards 2, as gamma.")
    lambdarank_truncation_level: int = _objective(
        30, integer(1), "A pair counts if one of it is among this many top rows."
    )
    lambdarank_norm: bool = _objective(True, BOOLEAN, "Even out the gradients of large and small queries.")
    label_gain: tuple[float, ...] = _objective((), kinds.NUMBERS, "The gain of each relevance; by default 2^label - 1.")

    boosting: str = _boosting(
        "gbdt", kinds.BOOSTING, "rf averages trees that all fit the labels: a random forest.", "boosting_type boost"
    )
    num_iterations: int = _boosting(
        100,
        integer(1),
        "Boosting rounds.",
        "num_iteration n_iter num_tree num_trees num_round num_rounds nrounds num_boost_round n_estimators max_iter",
    )
    learning_rate: float = _boosting(0.1, POSITIVE, "Shrinkage of each tree.", "shrinkage_rate eta")
    num_leaves: int = _boosting(
        31, integer(2, 131072), "Most leaves in a tree.", "num_leaf max_leaves max_leaf max_leaf_nodes"
    )
    max_depth: int = _boosting(-1, integer(), "Greatest depth of a tree; 0 or less is no limit.")
    min_data_in_leaf: int = _boosting(
        20,
        integer(0),
        "Fewest rows in a leaf, as estimated from the hessians.",
        "min_data_per_leaf min_data min_child_samples min_samples_leaf",
    )
    min_sum_hessian_in_leaf: float = _boosting(
        1e-3,
        NON_NEGATIVE,
        "Least sum of hessians in a leaf.",
        "min_sum_hessian_per_leaf min_sum_hessian min_hessian min_child_weight",
    )
    lambda_l1: float = _boosting(0.0, NON_NEGATIVE, "L1 penalty on leaf values.", "reg_alpha l1_regularization")
    lambda_l2: float = _boosting(0.0, NON_NEGATIVE, "L2 penalty on leaf values.", "reg_lambda lambda l2_regularization")
    min_gain_to_split: float = _boosting(0.0, NON_NEGATIVE, "A split must gain more than this.", "min_split_gain")
    max_delta_step: float = _boosting(
        0.0, kinds.NUMBER, "Limit on a leaf value before shrinkage; 0 is none.", "max_tree_output max_leaf_output"
    )
    path_smooth: float = _boosting(0.0, NON_NEGATIVE, "Pulls the values of small leaves towards their parent's.")
    max_cat_to_onehot: int = _boosting(4, integer(1), "Up to this many bins, a split takes one category at a time.")
    max_cat_threshold: int = _boosting(32, integer(1), "Most categories on the left of a split.")
    min_data_per_group: int = _boosting(100, integer(1), "Fewest rows in each group of categories that is tried.")
    cat_smooth: float = _boosting(10.0, NON_NEGATIVE, "Damps the categories that have few rows.")
    cat_l2: float = _boosting(10.0, NON_NEGATIVE, "Further L2 penalty in splits on many categories.")
    monotone_constraints: tuple[int, ...] = _boosting(
        (),
        kinds.DIRECTIONS,
        "For each feature: 1 if the score must rise with it, -1 if it must fall, or 0.",
        "mc monotone_constraint monotonic_cst",
    )
    monotone_constraints_method: str = _boosting(
        "basic",
        kinds.choice({"basic": "", "intermediate": "", "advanced": ""}),
        "Only basic is implemented.",
        "monotone_constraining_method mc_method",
    )
    monotone_penalty: float = _boosting(
        0.0,
        NON_NEGATIVE,
        "Holds monotone features back from about this many top levels.",
        "monotone_splits_penalty ms_penalty mc_penalty",
    )
    interaction_constraints: tuple[tuple[int, ...], ...] = _boosting(
        (), kinds.FEATURE_SETS, "The features of a branch must all be in one of these sets."
    )
    feature_pre_filter: bool = _boosting(True, BOOLEAN, "Skip features that min_data_in_leaf makes unsplittable.")

    data_sample_strategy: str = _sampling(
        "bagging", kinds.choice({"bagging": "", "goss": ""}), "goss draws each round's rows by their gradients."
    )
    bagging_fraction: float = _sampling(
        1.0, FRACTION, "Share of the rows in a bag; needs bagging_freq.", "sub_row subsample bagging"
    )
    pos_bagging_fraction: float = _sampling(
        1.0, FRACTION, "The same for the positive rows of binary.", "pos_sub_row pos_subsample pos_bagging"
    )
    neg_bagging_fraction: float = _sampling(
        1.0, FRACTION, "The same for its negative rows.", "neg_sub_row neg_subsample neg_bagging"
    )
    bagging_freq: int = _sampling(0, integer(), "Rounds between new bags; 0 is no bagging.", "subsample_freq")
    top_rate: float = _sampling(
        0.2, kinds.SHARE, "Share of the rows, those with the largest gradients, that goss keeps."
    )
    other_rate: float = _sampling(0.1, kinds.SHARE, "Share of the rows that goss draws from the rest.")
    feature_fraction: float = _sampling(
        1.0, FRACTION, "Share of the features that each tree may use.", "sub_feature colsample_bytree"
    )
    feature_fraction_bynode: float = _sampling(
        1.0, FRACTION, "Share of a tree's features that each node may use.", "sub_feature_bynode colsample_bynode"
    )
    extra_trees: bool = _sampling(False, BOOLEAN, "Try one random threshold of each feature in a node.", "extra_tree")
    seed: int | None = _sampling(None, SEED, "Derives the seeds that are not given.", "random_seed random_state")
    bagging_seed: int = _sampling(3, SEED, "Seed of the bags, and of goss.", "bagging_fraction_seed")
    feature_fraction_seed: int = _sampling(2, SEED, "Seed of each tree's and each node's features.")
    extra_seed: int = _sampling(6, SEED, "Seed of the thresholds of extra_trees.")

    look_ahead: bool | None = _scans(
        None, or_auto(BOOLEAN), "Guess each tree on resident features, then check it in a scan. The trees are the same."
    )
    working_set_features: int | float | Literal["auto"] | None = _scans(
        None, kinds.WORKING_SET, "Grow trees on this many features, kept at hand; auto is what fits. Changes the model."
    )
    working_set_rows: int | float | Literal["auto"] | None = _scans(
        None, kinds.WORKING_SET, "Grow trees on a sample of this many rows; auto is what fits. Changes the model."
    )
    working_set_refresh: int = _scans(25, integer(1), "Rounds between the scans that choose a working set afresh.")

    rows: str | None = _rows(None, kinds.ROWS, "Train on these rows only, counted from 0; by default all.")
    valid_rows: str | None = _rows(None, kinds.ROWS, "Validate on these rows; by default the others are trained on.")
    allow_overlap: bool = _rows(False, BOOLEAN, "Let valid_rows, or the queries that a fold tests, be trained on too.")
    row_numbers: str | None = _rows(
        None,
        kinds.choice({"input": "", "stored": ""}),
        "Whether row numbers and predictions count the rows that binning skipped.",
    )

    valid: tuple[str, ...] = _evaluation(
        (),
        kinds.PATHS,
        "Validation stores or files, on the command line.",
        "test valid_data valid_data_file test_data test_data_file valid_filenames",
    )
    metric: tuple[str, ...] = _evaluation(
        (), kinds.METRICS, "What to measure; by default the objective's own loss.", "metrics metric_types"
    )
    metric_freq: int = _evaluation(1, integer(1), "Rounds between metric lines, on the command line.", "output_freq")
    is_provide_training_metric: bool = _evaluation(
        False, BOOLEAN, "Measure the training data too.", "training_metric is_training_metric train_metric"
    )
    multi_error_top_k: int = _evaluation(1, integer(1), "multi_error accepts a class among the top k.")
    eval_at: tuple[int, ...] = _evaluation(
        (1, 2, 3, 4, 5),
        kinds.POSITIONS,
        "The top rows that ndcg and map look at.",
        "ndcg_eval_at ndcg_at map_eval_at map_at",
    )
    auc_mu_weights: tuple[float, ...] = _evaluation(
        (), kinds.NUMBERS, "For auc_mu, the cost of each confusion of classes, row by row; by default 1."
    )
    early_stopping_round: int = _evaluation(
        0,
        integer(),
        "Stop when a validation metric has not improved for this many rounds; 0 is never.",
        "early_stopping_rounds early_stopping n_iter_no_change",
    )
    early_stopping_min_delta: float = _evaluation(0.0, NON_NEGATIVE, "An improvement must be larger than this.")
    first_metric_only: bool = _evaluation(False, BOOLEAN, "Stop early on the first metric alone.")
    saved_feature_importance_type: int = _evaluation(
        0, integer(0, 1), "The model file ranks features by their splits (0) or by their gain (1)."
    )
    report: str | None = _evaluation(None, PATH, "Write a JSON summary of the run here.")

    nfold: int = _folds(5, integer(2, 2**15 - 1), "How many folds.")
    stratified: bool = _folds(True, BOOLEAN, "Give each fold its share of each class. Regression has no classes.")
    shuffle: bool = _folds(True, BOOLEAN, "Draw the folds at random, instead of cutting the rows in order.")
    fold_file: str | None = _folds(None, PATH, "Each row's fold, one to a line. Rows with -1 are never held out.")
    group_file: str | None = _folds(None, PATH, "Each row's group, one to a line. A group stays in one fold.")

    input_model: str | None = _long_runs(
        None,
        PATH,
        "Add rounds to this model. For bin: put edges at its thresholds. For task=predict: the model.",
        "model_in model_input",
    )
    checkpoint_dir: str | None = _long_runs(None, PATH, "Checkpoint here. The same command run again resumes.")
    checkpoint_interval: float = _long_runs(60.0, kinds.DURATION, "Time between checkpoints; 0 is every round.")
    time_limit: float | None = _long_runs(
        None, kinds.DURATION, "Checkpoint, write the model so far and stop before this much time has passed."
    )

    header: bool | None = _text(None, or_auto(BOOLEAN), "Whether a text file starts with names.", "has_header")
    delimiter: str | None = _text(None, or_auto(kinds.DELIMITER), "What separates the fields.")
    decimal: str | None = _text(None, or_auto(kinds.DECIMAL), "The decimal mark; the other one separates thousands.")
    date_order: str | None = _text(
        None, or_auto(kinds.choice({"dmy": "", "mdy": "", "ymd": ""})), "How to read a date such as 01/02/2020."
    )
    encoding: str | None = _text(None, or_auto(kinds.ENCODING), "auto reads UTF-8, UTF-16 and UTF-32.")
    skip_lines: int = _text(0, integer(0, 100_000), "Lines above the table, in each file.")
    totals_row: str = _text(
        "error",
        kinds.choice({"error": "", "skip": "", "keep": ""}),
        "For a last row that sums up the rows above it: skip leaves it out, and keep reads it as data.",
    )
    missing_values: tuple[str, ...] = _text((), kinds.WORDS, "More missing values, such as -999, in any format.")

    label_column: str = _columns("", kinds.COLUMN, "The label; by default the first column.", "label")
    weight_column: str = _columns(
        "", kinds.COLUMN, "Row weights, or none. A number does not count the label.", "weight"
    )
    ignore_column: str = _columns(
        "", kinds.COLUMNS, "Columns to leave out. Numbers do not count the label.", "ignore_feature blacklist"
    )

    categorical_feature: str = _columns(
        "",
        kinds.COLUMNS_OR_AUTO,
        "Columns of categories, beside those of text. Numbers do not count the label.",
        "cat_feature categorical_column cat_column categorical_features",
    )
    group_column: str = _columns(
        "", kinds.COLUMN, "Query ids. A number does not count the label.", "group group_id query_column query query_id"
    )
    repeated_query_ids: str = _columns(
        "error", kinds.choice({"error": "", "new": ""}), "new lets a query id that comes back start another query."
    )
    init_score_column: str = _columns("", kinds.COLUMNS, "Initial scores, a column for each class, or none.")
    id_column: str = _columns("", kinds.COLUMN, "Kept as it is, and written beside each prediction.")
    keep_columns: str = _columns("", kinds.COLUMNS, "Kept as they are, to choose labels, weights or rows by later.")
    bad_rows: str = _columns(
        "error",
        kinds.choice({"error": "", "skip": "", "missing": ""}),
        "skip drops a row that cannot be read, and missing reads its bad fields as missing values.",
    )
    missing_label: str = _columns("error", kinds.choice({"error": "", "skip": ""}), "skip drops rows without a label.")

    max_bin: int = _binning(
        255, integer(2, 65535), "Most bins for a feature. Up to 16 take half a byte, and up to 256 one.", "max_bins"
    )
    max_bin_by_feature: tuple[int, ...] = _binning((), kinds.BIN_COUNTS, "max_bin for each feature in turn.")
    min_data_in_bin: int = _binning(3, integer(1), "Fewest sampled rows in a bin.")
    bin_construct_sample_cnt: int = _binning(
        200000, integer(1), "Rows sampled to place the edges.", "subsample_for_bin"
    )
    use_missing: bool = _binning(True, BOOLEAN, "Give NaN a bin of its own, instead of reading it as 0.")
    zero_as_missing: bool = _binning(False, BOOLEAN, "Treat 0 as missing too, as absent entries of sparse data are.")
    data_random_seed: int = _binning(1, SEED, "Seed of that sample.", "data_seed")

    reference: str | None = _store(None, PATH, "Take the bin edges of this store, as validation data must.")
    chunk_rows: int | None = _store(None, or_auto(integer(1)), "Rows in a tile, rounded up as the format needs.")
    chunk_features: int | None = _store(None, or_auto(integer(1)), "Features in a tile, rounded up likewise.")
    overwrite: bool = _store(False, BOOLEAN, "Replace a finished store.")
    append: Literal["rows", "columns"] | None = _store(None, kinds.APPEND, "Add the input to a finished store.")
    new_bins: bool | None = _store(
        None,
        or_auto(BOOLEAN),
        "Give the new values of appended rows bins; auto does, unless the store had a reference.",
    )

    predict_raw_score: bool = _prediction(
        False, BOOLEAN, "Give scores before the sigmoid or softmax.", "is_predict_raw_score predict_rawscore raw_score"
    )
    predict_leaf_index: bool = _prediction(
        False, BOOLEAN, "Give the leaf that a row ends in, for each tree.", "is_predict_leaf_index leaf_index"
    )
    predict_contrib: bool = _prediction(
        False, BOOLEAN, "Give each feature's SHAP value, and then the expected score.", "is_predict_contrib contrib"
    )
    predict_disable_shape_check: bool = _prediction(
        False, BOOLEAN, "Accept data with more or fewer columns than the model has features."
    )
    start_iteration_predict: int = _prediction(0, integer(), "The first round to use, from 0.")
    num_iteration_predict: int = _prediction(-1, integer(), "How many rounds to use; 0 or less is all.")
    pred_early_stop: bool = _prediction(
        False, BOOLEAN, "In classification and ranking, leave out the later trees for a row whose margin is wide."
    )
    pred_early_stop_freq: int = _prediction(10, integer(1), "Rounds between looks at the margins.")
    pred_early_stop_margin: float = _prediction(
        10.0, NON_NEGATIVE, "The margin to exceed: twice the size of a raw score, or the lead of the best class."
    )

    pcie_rate: float | None = _rates(None, POSITIVE, "GB/s from host memory to the GPU.")
    read_rate: float | None = _rates(None, POSITIVE, "GB/s from the store's disk.")
    kernel_rate: float | None = _rates(None, POSITIVE, "GB/s of bins through the histogram kernel.")

    device_type: str = _machine("auto", kinds.DEVICE, "auto takes a GPU if one works; cuda never falls back.", "device")
    gpu_device_id: tuple[int, ...] = _machine((0,), kinds.GPU_IDS, "Which GPU to use. A list starts a worker for each.")
    gpu_memory: int | None = _machine(
        None, or_auto(SIZE), "GPU budget, beyond the CUDA context; auto is most of what is free."
    )
    host_memory: int | None = _machine(
        None, or_auto(SIZE), "RAM budget, beyond Python and its libraries; auto is most of what is free."
    )
    num_threads: int = _machine(0, integer(), "CPU threads; 0 is all.", "num_thread nthread nthreads n_jobs")
    watchdog_timeout: float = _machine(
        300.0, kinds.DURATION, "Name a step that has made no progress for this long; 0 is never."
    )
    watchdog_action: str = _machine(
        "warn", kinds.choice({"warn": "", "exit": ""}), "exit ends a stalled run, so that a scheduler can restart it."
    )
    num_workers: int = _machine(0, integer(0), "Start a local dask cluster of this many processes.")
    scheduler: str | None = _machine(None, kinds.ADDRESS, "A running dask scheduler.")
    tree_learner: str = _machine(
        "auto",
        kinds.choice({"auto": "serial", "feature": "feature_parallel", "data": "data_parallel voting voting_parallel"}),
        "Whether workers own features or rows (data). The trees are the same.",
        "tree tree_type tree_learner_type",
    )
    worker_timeout: float = _machine(60.0, kinds.DURATION, "Train on without a worker that is silent for this long.")
    scratch_dir: str | None = _machine(
        None,
        kinds.LOCAL_PATH,
        "Folder for spilled state and temporary stores; by default the system's temporary folder.",
    )
    cache_dir: str | None = _machine(
        None, kinds.LOCAL_PATH, "Keep stores binned on the way, and the tiles of remote ones, for the next run."
    )
    cache_size: int | None = _machine(None, or_auto(SIZE), "Most that cache_dir holds; the longest unused go first.")
    storage_options: StorageOptions | None = _machine(  # noqa: RUF009 (it declares a field)
        None, kinds.STORAGE_OPTIONS, "fsspec's options for URLs, such as endpoint_url, key and secret."
    )
    direct_io: bool | None = _machine(
        None, or_auto(BOOLEAN), "Read past the page cache; auto does when the store outgrows RAM."
    )
    verbosity: int = _machine(1, integer(), "Below 0 errors only, 0 warnings, 1 progress, 2 detail.", "verbose")

    config: str | None = _task(None, PATH, "A file of key = value lines.", "config_file")
    task: str = _task("train", kinds.TASK, "save_binary only bins data and valid.", "task_type")
    data: str | None = _task(
        None, PATH, "What to train on or to predict.", "train train_data train_data_file data_filename"
    )
    output_model: str = _task("LightGBM_model.txt", PATH, "Where train writes the model.", "model_output model_out")
    output_result: str = _task(
        "LightGBM_predict_result.txt",
        PATH,
        "Where predict writes.",
        "predict_result prediction_result predict_name prediction_name pred_name name_pred",
    )
    snapshot_freq: int = _task(
        -1, integer(), "Every this many rounds, write the model so far to MODEL.snapshot_iter_N.", "save_period"
    )
    save_binary: bool = _task(
        False, BOOLEAN, "Keep the store of each data file, as FILE.bin.", "is_save_binary is_save_binary_file"
    )


PARAMETERS: dict[str, Parameter] = {field.name: field.metadata["parameter"] for field in dataclasses.fields(Table)}
