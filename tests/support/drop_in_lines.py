"""Lines of scripts, for `both_libraries`, that use every public name of LightGBM and must give what LightGBM does."""

from both_libraries import lines

MODULES = lines("""
[importlib.import_module(lgb.__name__ + "." + name) is getattr(lgb, name)
    for name in "basic callback compat dask engine plotting sklearn".split()]
[getattr(lgb.engine, name) is getattr(lgb, name) for name in ("train", "cv", "CVBooster")]
[getattr(lgb.basic, name) is getattr(lgb, name) for name in ("Booster", "Dataset", "EvalResult", "Sequence")]
[issubclass(lgb.basic.LGBMDeprecationWarning, FutureWarning), issubclass(lgb.basic.LightGBMError, Exception)]
[lgb.compat.PANDAS_INSTALLED, lgb.compat.SKLEARN_INSTALLED, lgb.compat.LGBMNotFittedError]
[lgb.compat.pd_DataFrame, lgb.compat.pd_Series, lgb.compat.pd_CategoricalDtype, lgb.compat.concat]
type(lgb.__version__)
""")

DATASET = lines("""
d = full().construct(); d.get_label(), d.get_weight(), d.get_group(), d.get_init_score(), d.get_position()
d = full().construct(); d.label, d.weight, d.group, d.init_score, d.position, d.feature_name, d.data, d.reference
d = full().construct(); [d.get_field(name) for name in ("label", "weight", "group", "init_score", "position")]
d = data().construct(); d.get_weight(), d.get_group(), d.get_init_score(), d.get_field("group"), d.used_indices
d = full(); d.get_label(), d.get_weight(), d.get_group(), d.get_init_score(), d.label, d.group, d.feature_name
d = data(label=pd.Series(YES), weight=W.tolist()); d.get_label(), d.weight, d.construct().get_label(), d.weight
d = data(); d.set_label(YES.tolist()).get_label(), d.set_label(YES).get_label(), d.construct().get_label()
d = data(label=pa.chunked_array([Y]), weight=pl.Series(W), group=pa.chunked_array([GROUP])).construct();
    d.get_label(), d.get_weight(), d.get_group()
data(label=pd.DataFrame({"y": Y})).construct().get_label(), data(label=Y[:, None]).construct().get_label()
data(init_score=SCORES.T.ravel()).construct().get_init_score(), data(init_score=W).construct().get_init_score()
data(init_score=pd.DataFrame(SCORES)).construct().init_score, data(init_score=SCORES.tolist()).construct().init_score
data(init_score=pa.table(dict(zip("abc", SCORES.T)))).construct().get_init_score()
d = data().construct(); d.set_label(YES).get_label(), d.set_weight(W).get_weight(), d.set_group(GROUP).get_group()
d = data(position=np.arange(ROWS, dtype="i4") % 4); d.position, d.construct().get_position(), d.get_field("position")
b = model().refit(X[:90], W[:90], 0.5, weight=W[90:180]); b.predict(X), b.params, b.train_set.num_data()
d = data().construct(); d.set_init_score(W).get_init_score(), d.set_position(None).get_position()
d = full().construct(); d.set_field("group", [40, 200]).get_field("group"), d.set_field("label", W).get_field("label")
d = full().construct(); [d.set_field(name, None).get_field(name) for name in ("weight", "group", "init_score")]
d = lgb.Dataset(X, params=P); d.label, d.weight, d.feature_name, d.categorical_feature = Y, W, [*"pqrs"], ["q"];
    d.categorical_feature, d.construct().get_feature_name(), d.get_label(), d.get_weight()
d = full().construct().subset([90, 3, 31, 32, 119]).construct();
    d.get_label(), d.get_weight(), d.get_group(), d.get_init_score(), d.used_indices, d.num_data()
d = data(categorical_feature=[2]); s = d.subset([5, 1]);
    s.used_indices, s.categorical_feature, s.get_ref_chain() == {s, d}
[data(table, free_raw_data=False).subset([9, 3]).construct().get_data() for table in (X, FRAME,
    scipy.sparse.csc_matrix(X))]
d = data(free_raw_data=False).construct(); d.get_data(), d.data, d.free_raw_data
d = data().construct(); d.num_data(), d.num_feature(), d.get_feature_name(), [*map(d.feature_num_bin, range(4))]
d = data(FRAME, categorical_feature=None).construct();
    d.feature_num_bin("b"), d.feature_name, d.pandas_categorical or []
d = data(TOWNS); d.pandas_categorical, d.construct().pandas_categorical, d.categorical_feature, d.feature_num_bin("c")
d = data(TOWNS).construct(); d.create_valid(TOWNS).construct().pandas_categorical, d.subset([1]).pandas_categorical
d = data(FRAME, feature_name=[*"pqrs"]).create_valid(FRAME).construct(); [*map(d.feature_num_bin, range(4))]
data().construct().set_feature_name([*"pqrs"]).get_feature_name()
d = data().set_categorical_feature([2]); d.categorical_feature, d.construct().feature_num_bin(2)
d = data(); v = data(X[:9], Y[:9]).set_reference(d); v.get_ref_chain() == {v, d}, v.construct().feature_num_bin(0)
d = data(FRAME[["a", "b"]]).construct().add_features_from(data(FRAME[["c"]]).construct());
    d.get_feature_name(), d.feature_num_bin("c"), d.get_label()
d = data(); d.save_binary("saved.bin") is d, lgb.Dataset("saved.bin", params=P).construct().get_label()
[data(table).construct().feature_num_bin(0) for table in (rows(X), [rows(X[:70]), rows(X[70:])], [X[:7], X[7:]])]
[data(table).construct().get_feature_name() for table in (pa.table(FRAME), pl.from_pandas(FRAME),
    scipy.sparse.csr_matrix(X))]
lgb.Sequence.batch_size
lgb.Dataset(X).get_params(), lgb.Dataset(X, params={"max_bins": 7, "eta": 1, "use_missing": None}).get_params()
d = data(params=P | {"max_bins": 7}, categorical_feature=[2]); d.get_params(), d.construct().get_params()
data(TOWNS).construct().get_params(), data(FRAME, categorical_feature=["c", "a"]).construct().get_params()
d = data(params=P | {"max_bin": 7}); v = d.create_valid(X, Y); v.get_params(), v.construct().get_params()
data(params=P | {"max_bins": 7}).subset([1, 2]).construct().get_params()
d = data(); lgb.train(P | {"max_bin": 7}, d, 1); d.get_params(), d.create_valid(X, Y).construct().get_params()
""")

BOOSTER = lines("""
b = model("multiclass"); b.num_feature(), b.num_trees(), b.current_iteration(), b.num_model_per_iteration()
b = model("binary"); b.feature_name(), b.lower_bound(), b.upper_bound(), b.best_iteration, b.best_score, b.params
b = model(); b.feature_importance(), b.feature_importance("gain"), b.feature_importance(iteration=1)
b = model(); b.get_leaf_output(1, 2), b.set_leaf_output(1, 2, 9).get_leaf_output(1, 2), b.predict(X)
model().shuffle_models().predict(X, num_iteration=2), model().shuffle_models(1, 3).predict(X, num_iteration=2)
model("categories").dump_model(), model("multiclass").dump_model(2, 1, "gain")["tree_info"]
model().dump_model(object_hook=lambda node: node.get("leaf_value", node))["tree_info"]
model("categories").trees_to_dataframe(), model("categories").pandas_categorical, model().pandas_categorical
b = model(); b.get_split_value_histogram(0), b.get_split_value_histogram("Column_0", 2, True)
model("categories").model_to_string(), model().model_to_string(2, 0, "gain")
b = model(); b.save_model(Path("m.txt"), 2) is b, Path("m.txt").read_text(), lgb.Booster(model_file="m.txt").predict(X)
model().model_from_string(model("binary").model_to_string()).predict(X)
[each.predict(X) for each in (copy.copy(model()), copy.deepcopy(model()), pickle.loads(pickle.dumps(model())))]
b = model(); b.free_dataset() is b, b.free_network() is b, hasattr(b, "train_set"), hasattr(b, "valid_sets")
[model(kind).predict(X[:size], **{option: True}) for kind in ("regression", "binary", "multiclass")
    for size in (1, 9) for option in ("raw_score", "pred_leaf", "pred_contrib", "validate_features")]
b = model(); b.predict(X, 1), b.predict(X, 1, 2), b.predict(X, -5, 0), b.predict(X, 9),
    b.predict(X, 0, 1, pred_leaf=True)
[model("binary").predict(table) for table in (FRAME, X.tolist(), X.astype(np.float32), X.astype(int), pa.table(FRAME),
    pl.from_pandas(FRAME), scipy.sparse.csr_matrix(X), scipy.sparse.csc_matrix(X), scipy.sparse.coo_matrix(X))]
[model(kind).predict(make(X), pred_contrib=True) for kind in ("binary", "multiclass")
    for make in (scipy.sparse.csr_matrix, scipy.sparse.csc_matrix)]
model().predict(scipy.sparse.csr_matrix(X.astype(np.float32)), pred_contrib=True)
model().predict(pd.Series(X[0])), model("binary").predict(FRAME.iloc[3])
model("categories").predict(TOWNS), model("binary").predict(FRAME, validate_features=True)
np.savetxt("x.csv", np.column_stack([Y, X]), "%g", ","); model("multiclass").predict("x.csv")
FRAME.to_csv("x.csv", index=False); model("binary").predict(Path("x.csv"), data_has_header=True)
model().predict(X, num_threads=-2, pred_early_stop=None), model().predict(X[:, :3], predict_disable_shape_check=True)
b = stepped(); b.update(), b.eval_train(), b.eval_valid(worst), b.current_iteration(), b.best_iteration, b.best_score
b = stepped(); b.update(); b.rollback_one_iter().eval_valid(), b.set_train_data_name("mine").eval_train([worst, None])
b = stepped(); b.eval(b.train_set.create_valid(X[100:], Y[100:]), "other"), b.name_valid_sets, len(b.valid_sets)
b = stepped(); b.train_set.get_label(), b.valid_sets[0].get_label(), b.eval(b.valid_sets[0], "again")
b = stepped(); b.update(b.train_set.create_valid(X[:200], Y[:200])); b.train_set.num_data(), b.predict(X)
b = stepped(); b.update(fobj=squares), b.predict(X), b.params
b = stepped(); b.reset_parameter({"eta": 0.5, "lambda_l2": None}).update(); b.predict(X), b.params
stepped(P | {"eta": 0.3, "max_bins": 9}).params, lgb.Booster(P, data(params=P | {"max_bins": 9})).params
b = stepped().free_dataset(); hasattr(b, "train_set"), b.predict(X)
b = lgb.Booster(P, data()); b.current_iteration(), b.num_trees(), b.predict(X), b.feature_importance()
b = lgb.Booster(P | {"min_data_in_leaf": 200, "feature_pre_filter": False}, data()); b.update(), b.num_trees()
""")

TRAINING = lines("""
b = trained(); b.predict(X), b.best_iteration, b.best_score, b.params, b.pandas_categorical
b = trained(table=TOWNS); b.pandas_categorical, b.params, b.predict(TOWNS)
trained(P | {"eta": 0.3, "application": "binary", "num_trees": 2, "lambda_l1": None}, YES).params
b = trained(P | {"objective": squares, "metric": "l2"}, feval=worst); b.params, b.best_score, b.predict(X)
b = trained(P | {"eta": 3, "early_stopping": 1}, rounds=9); b.best_iteration, b.best_score, b.num_trees(), b.params
[trained(P | {name: None}).best_score for name in ("metric", "objective", "early_stopping_round", "seed", "max_bin")]
[trained(P | {"metric": metric}).best_score for metric in ("None", [None], ["l1", None], [], "", {"l1"}, ("l1", "l2"))]
[trained(P | {"early_stopping_round": rounds}).params for rounds in (None, -1, 0)]
trained(P | {"learning_rate": None, "eta": 0.5}).predict(X), trained(P | {"num_threads": -3}).params
trained(P | {"num_leaves": "5", "learning_rate": np.float32(0.5), "max_depth": np.int8(2)}).predict(X)
trained(P | {"monotone_constraints": np.array([1, -1, 0, 0]), "interaction_constraints": [[0], [1, 2]]}).predict(X)
d = data(); lgb.train(P, d, 2, d).best_score, lgb.train(P, d, 2, [d, data(reference=d)], ["a"]).best_score
trained(feval=[worst, lambda scores, data: [("one", 1.0, True), ("two", 2.0, False)]], valid_names="v").best_score
b = trained(init_model=model()); b.current_iteration(), b.predict(X), b.params
b = trained(keep_training_booster=True); b.update(), b.eval_valid(), b.name_valid_sets, b.train_set.num_data()
trained(MULTI, KINDS).predict(X), lgb.train(P | {"objective": "lambdarank"}, data(label=KINDS, group=GROUP),
    2).predict(X)
crossed(), crossed(BINARY, YES, metrics=["auc", "l1"], eval_train_metric=True, feval=worst)
crossed(folds=KFold(3)), crossed(folds=None, nfold=3, stratified=False, shuffle=False), crossed(folds=iter(FOLDS))
crossed(P | {"objective": squares, "metric": "l2"}), crossed(metrics=[]), crossed(metrics="None")
r = crossed(P | {"eta": 3, "early_stopping_round": 1}, rounds=9, return_cvbooster=True);
    r, r["cvbooster"].best_iteration
c = crossed(return_cvbooster=True)["cvbooster"]; c.predict(X), c.best_iteration, c.num_trees(), c.boosters[1].params
c = crossed(return_cvbooster=True)["cvbooster"]; c.update(), c.eval_valid(), c.boosters[0].train_set.get_label()
c = crossed(return_cvbooster=True)["cvbooster"]; c.boosters[0].best_iteration, c.boosters[0].best_score
c = crossed(return_cvbooster=True)["cvbooster"]; c.save_model("c.json") is c, lgb.CVBooster("c.json").predict(X),
    lgb.CVBooster().model_from_string(c.model_to_string(2)).num_trees(), pickle.loads(pickle.dumps(c)).predict(X)
r = crossed(fpreproc=lambda a, b, params: (a, b, params | {"eta": float(a.construct().get_label().mean()) / 4}),
    return_cvbooster=True, feval=worst); c = r["cvbooster"]; r, c.update(), c.eval_valid(), c.boosters[1].params
c = lgb.CVBooster(); c.boosters, c.best_iteration, json.loads(c.model_to_string())
""")

CALLBACKS = lines("""
seen(lambda env: (env.iteration, env.begin_iteration, env.end_iteration, env.evaluation_result_list, env.params))
seen(lambda env: (env.iteration, env.evaluation_result_list, env.params), crossed, params=P | {"eta": 0.2})
seen(lambda env: (env.model.eval_train(), env.model.eval_valid(worst), env.model.name_valid_sets))
seen(lambda env: (env.model.train_set.get_label(), env.model.eval(env.model.valid_sets[0], "v"), env.model.params))
seen(lambda env: (env.model.predict(X), env.model.current_iteration(), env.model.best_iteration))
seen(lambda env: (env.model.eval_train(), env.model.eval_valid(), env.model.boosters[1].train_set.get_label()), crossed)
seen(lambda env: (env.model.eval_valid(worst), env.model.boosters[0].name_valid_sets), crossed, eval_train_metric=True)
seen(lambda env: [(r.dataset_name, r.metric_name, r.metric_value, r.maximize, r.metric_std_dev, r.is_cv_result(),
    len(r))
    for r in env.evaluation_result_list], crossed)
r = lgb.EvalResult("a", "b", 0.5, True); r, r.metric_std_dev, r.is_cv_result(), len(r), r[:4], r._fields, r._asdict()
r = lgb.EvalResult("a", "b", 0.5, True, metric_std_dev=0.1); r._replace(maximize=False), pickle.loads(pickle.dumps(r))
e = lgb.EarlyStopException(3, [("a", "b", 0.5, True)]); e.best_iteration, e.best_score
[field.name for field in dataclasses.fields(lgb.callback.CallbackEnv)]
history = {"old": 1}; trained(callbacks=[lgb.record_evaluation(history), lgb.log_evaluation(0)]); history
history = {}; crossed(callbacks=[lgb.record_evaluation(history)]); history
b = trained(callbacks=[lgb.reset_parameter(eta=[0.5, 0.2, 0.3], lambda_l2=lambda round: round)]); b.predict(X), b.params
crossed(callbacks=[lgb.reset_parameter(learning_rate=[0.5, 0.2, 0.3])])
b = trained(rounds=9, callbacks=[lgb.early_stopping(1, True, False, 0.15)]); b.best_iteration, b.best_score
trained(callbacks=[lgb.early_stopping(0)]).best_iteration, trained(callbacks=[lgb.early_stopping(5,
    verbose=False)]).best_iteration
[(each.order, each.before_iteration) for each in map(pickle.loads, map(pickle.dumps, (lgb.early_stopping(2),
    lgb.log_evaluation(), lgb.record_evaluation({}), lgb.reset_parameter(eta=[1]))))]
lgb.early_stopping(4).stopping_rounds, lgb.log_evaluation(3).period, lgb.record_evaluation({}).eval_result,
    lgb.reset_parameter(eta=[1]).kwargs, lgb.early_stopping(4, min_delta=0.5).min_delta, lgb.early_stopping(0).enabled
""")

ESTIMATORS = lines("""
[kind().get_params() for kind in (lgb.LGBMModel, lgb.LGBMRegressor, lgb.LGBMClassifier, lgb.LGBMRanker)]
[(kind(max_bin=9).get_params(), repr(clone(kind(num_leaves=5))), kind().to_local().get_params(), kind().to_local(),
    inspect.getfullargspec(kind).kwonlydefaults, pickle.loads(pickle.dumps(kind())).client)
    for kind in (lgb.DaskLGBMRegressor, lgb.DaskLGBMClassifier, lgb.DaskLGBMRanker)]
m = lgb.LGBMRegressor(max_bin=9).set_params(num_leaves=5, alpha=0.3); m.get_params(), clone(m).get_params(), repr(m)
m = lgb.LGBMRegressor(**E).fit(FRAME, Y, W, eval_X=FRAME[:99], eval_y=Y[:99], eval_metric="l1"); m.predict(FRAME),
    m.score(FRAME, Y), m.best_iteration_, m.best_score_, m.evals_result_, m.feature_importances_, m.feature_name_,
    m.n_estimators_, m.n_iter_, m.n_features_, m.n_features_in_, m.objective_, m.fitted_, m.booster_,
    m.feature_names_in_.tolist()
m = lgb.LGBMModel(objective="huber", importance_type="gain", **E).fit(X, Y); m.predict(X), m.feature_importances_,
    hasattr(m, "feature_names_in_"), m.evals_result_, m.best_score_
m = lgb.LGBMClassifier(**E).fit(X, np.array(["no", "yes"])[YES]); m.predict(X), m.predict_proba(X), m.classes_,
    m.n_classes_, m.decision_function(X), m.objective_, m.predict(X, pred_leaf=True), m.predict(X, raw_score=True)
m = lgb.LGBMClassifier(class_weight="balanced", **E).fit(X, KINDS * 5, eval_set=[(X[:99], KINDS[:99] * 5)],
    eval_metric="error", eval_names=["v"]); m.predict(X), m.predict_proba(X), m.score(X, KINDS * 5), m.evals_result_
[lgb.LGBMClassifier(**E).fit(X, y).predict(X) for y in (YES > 0, YES.astype(float), YES.tolist(),
    pd.Series(YES).astype(str))]
m = lgb.LGBMRanker(**E).fit(X, KINDS, group=GROUP, eval_X=X[:120], eval_y=KINDS[:120], eval_group=[[40, 80]],
    eval_at=[2]);
    m.predict(X), m.evals_result_, m.objective_, m.booster_.params
lgb.LGBMRegressor(**E).fit(X, Y).booster_.params
lgb.LGBMClassifier(**E | {"metric": "auc", "max_bins": 9, "random_state": 3}).fit(X, YES,
    eval_metric="l1").booster_.params
lgb.LGBMClassifier(**E).fit(TOWNS, KINDS).booster_.params
[lgb.LGBMRegressor(**E | {"n_jobs": jobs}).fit(X, Y).booster_.params["num_threads"] for jobs in (-1, -2, -99, 0, 2)]
[lgb.LGBMRegressor(**E | {name: None}).fit(X, Y, eval_X=X[:99], eval_y=Y[:99]).best_score_
    for name in ("metric", "n_jobs", "learning_rate", "max_bin", "early_stopping_round")]
[lgb.LGBMRegressor(**E, metric=metric).fit(X, Y, eval_X=X[:99], eval_y=Y[:99], eval_metric="mape").evals_result_
    for metric in (None, "None", ["l1", None])]
lgb.LGBMRegressor(**E, max_depth=None, min_data_in_leaf=5).fit(X, Y).booster_.params
lgb.LGBMRegressor(**E).fit(pd.DataFrame(X), Y).predict(pd.DataFrame(X), validate_features=True)
kinds = []; metric = lambda y, scores, weight, group: kinds.append((y, weight, group)) or ("m", 0.0, False);
    lgb.LGBMRanker(**E).fit(X, KINDS, W, group=GROUP, eval_X=X, eval_y=KINDS, eval_group=[GROUP], eval_metric=metric);
    kinds
m = lgb.LGBMRegressor(objective=lambda y, scores: (scores - y, np.ones(len(y))),
    **E).fit(X, Y, eval_X=X[:99], eval_y=Y[:99]);
    m.predict(X), m.best_score_, m.booster_.params
m = lgb.LGBMRegressor(**E).fit(X, Y); lgb.LGBMRegressor(**E).fit(X, Y, init_model=m).n_estimators_,
    pickle.loads(pickle.dumps(m)).predict(X, num_iteration=2), m.predict(X, pred_contrib=True)
[vars(kind().get_metadata_routing().fit)["_requests"] for kind in (lgb.LGBMRegressor, lgb.LGBMClassifier,
    lgb.LGBMRanker)]
""")

PLOTS = lines("""
lgb.plot_importance(model()), lgb.plot_importance(model(), importance_type="gain", max_num_features=2, title=None)
lgb.plot_split_value_histogram(model(), 0), lgb.plot_split_value_histogram(model("binary"), "a", bins=3)
history = {}; trained(callbacks=[lgb.record_evaluation(history)]); lgb.plot_metric(history)
g = lgb.create_tree_digraph(model(), 1, name="mine"); type(g), g.name, sum("->" in line for line in g.body)
""")

SAME = MODULES + DATASET + BOOSTER + TRAINING + CALLBACKS + ESTIMATORS + PLOTS

ERRORS = lines("""
lgb.register_logger(print)
lgb.Sequence()
# Datasets
data(object()).construct()
data({"a": 1}).construct()
data(X[0]).construct()
data(FRAME[:0], Y[:0]).construct()
data([X, X[:, 1:]]).construct()
data([X, "text"]).construct()
data("absent.csv", None).construct()
data(label=Y[:9]).construct()
data(label=object()).construct()
data(label=SCORES).construct()
data(label=pd.DataFrame(SCORES)).construct()
data(weight=W[:9]).construct()
data(weight="text").construct()
data(weight=SCORES).construct()
data(group=[1, 2]).construct()
data(group=3).construct()
data(init_score=W[:7]).construct()
data(init_score=2.0).construct()
data(feature_name=["a"]).construct()
data(feature_name=[*"aabc"]).construct()
data(categorical_feature=["absent"]).construct()
data(FRAME, categorical_feature=["absent"]).construct()
data(categorical_feature=[1.5]).construct()
data(params={"max_bin": 1}).construct()
data(params={"max_bin": {"a": 1}}).construct()
data(params={"max_bin_by_feature": [3]}).construct()
data().construct().get_data()
data().construct().get_field("absent")
data().construct().set_field("absent", W)
data().construct().set_field("absent", None)
data().construct().set_label(Y[:9])
data().construct().set_feature_name(["a"])
data().construct().set_categorical_feature([1])
data().construct().set_reference(data(X + 0.5))
data().construct().feature_num_bin(4)
data().construct().feature_num_bin("absent")
data().construct().add_features_from(data(X[:9], Y[:9]).construct())
data().save_binary("x" * 300 + "/saved.bin")
data().subset([1, ROWS]).construct()
data().subset([]).construct()
# Boosters
lgb.Booster()
lgb.Booster(P, X)
lgb.Booster(model_file="absent.txt")
lgb.Booster(model_str="no model")
lgb.Booster(model_str=3)
model().save_model("x" * 300 + "/model.txt")
model().save_model("model.txt", importance_type="absent")
model().feature_importance("absent")
model().dump_model(importance_type="absent")
model().get_leaf_output(9, 0)
model().set_leaf_output(0, 9, 1)
trained(P | {"categorical_feature": [0], "min_data_per_group": 5}).get_split_value_histogram(0)
model().predict(X[:, :2])
model().predict(X[0])
model().predict(object())
model().predict(None)
model().predict([[1, 2], [3]])
model().predict("absent.csv")
model().predict(X, num_threads={})
model("binary").predict(FRAME.rename(columns={"a": "z"}), validate_features=True)
model("binary").predict(FRAME.rename(columns={"d": "z"}), validate_features=True)
model("binary").predict(FRAME[[*"bacd"]], validate_features=True)
model("binary").predict(FRAME.assign(e=1), validate_features=True)
model("binary").predict(FRAME.assign(a="text"))
model().predict(FRAME, validate_features=True)
model().update()
model().eval(data(), "name")
model().eval_train()
model().add_valid(data(), "name")
model().train_set
lgb.Booster(P, data()).trees_to_dataframe()
stepped().update(X)
stepped().add_valid(X, "name")
stepped().eval(X, "name")
stepped().add_valid(data(X + 0.5).construct(), "name")
stepped().update(fobj=lambda scores, data: (scores[:9], scores[:9]))
b = stepped(); b.update(fobj=squares); b.update()
stepped().reset_parameter({"num_class": 3})
stepped().reset_parameter({"num_leaves": 1})
lgb.CVBooster("absent.json")
# Training
lgb.train(P, X)
lgb.train(P, data(), valid_sets=[X])
trained(rounds=0)
trained(P | {"num_trees": -1})
trained(P | {"objective": "absent"})
trained(P | {"objective": "multiclass"})
trained(P | {"objective": "lambdarank"}, KINDS)
trained(P | {"objective": "poisson"})
trained(P | {"objective": "none"})
trained(P | {"num_leaves": "many"})
trained(P | {"num_leaves": object()})
trained(P | {"learning_rate": 0})
trained(P | {"early_stopping_round": 1.5})
trained(P | {"early_stopping_round": 1}, valid_sets=None)
trained(MULTI, KINDS + 1)
trained(init_model="absent.txt")
trained(feval=3)
trained(feval=lambda scores, data: 3)
trained(callbacks=[lgb.early_stopping(1)], valid_sets=None)
trained(callbacks=[lgb.early_stopping(1, min_delta=[1, 2])])
trained(callbacks=[lgb.early_stopping(1, min_delta=-1)])
trained(callbacks=[lgb.reset_parameter(eta=[1])])
trained(callbacks=[lgb.reset_parameter(eta=1)])
lgb.train(P | {"max_bin": 7}, data().construct())
lgb.early_stopping("3")
lgb.early_stopping(None)
lgb.record_evaluation([])
lgb.cv(P, X)
crossed(rounds=0)
crossed(folds=3)
crossed(fpreproc=3)
crossed(fpreproc=lambda a, b, params: None)
crossed(fpreproc=lambda a, b, params: (a, b))
crossed(BINARY, YES, folds=None, nfold=1)
# Estimators
lgb.LGBMRegressor().predict(X)
lgb.LGBMClassifier().predict_proba(X)
lgb.LGBMClassifier().classes_
lgb.LGBMRegressor().booster_
lgb.LGBMRegressor().n_features_in_
lgb.LGBMRegressor().feature_names_in_
lgb.LGBMRegressor(**E).fit(X, Y).feature_names_in_
lgb.LGBMModel().fit(X, Y)
lgb.DaskLGBMRegressor().client_
lgb.DaskLGBMRegressor().fit(X, Y)
lgb.DaskLGBMClassifier().fit(X, YES)
lgb.DaskLGBMRanker().fit(X, KINDS, group=GROUP)
lgb.DaskLGBMRegressor().predict(X)
lgb.DaskLGBMClassifier().predict(X)
lgb.DaskLGBMClassifier().predict_proba(X)
lgb.DaskLGBMRanker().predict(X)
lgb.LGBMRegressor(**E, importance_type="absent").fit(X, Y).feature_importances_
lgb.LGBMRegressor(**E).fit(X, None)
lgb.LGBMRegressor(**E).fit(X, Y[:9])
lgb.LGBMRegressor(**E).fit(X, Y * np.nan)
lgb.LGBMRegressor(**E).fit(X, Y, W[:9])
lgb.LGBMRegressor(**E).fit(X, Y, eval_X=X)
lgb.LGBMRegressor(**E).fit(X, Y, eval_X=(X, X), eval_y=(Y,))
lgb.LGBMRegressor(**E).fit(X, Y, eval_set=[(X, Y)], eval_X=X, eval_y=Y)
lgb.LGBMRegressor(**E).fit(X, Y, eval_X=X[:9], eval_y=Y[:9], eval_sample_weight=W)
lgb.LGBMRegressor(**E, objective=lambda y: y).fit(X, Y)
lgb.LGBMRegressor(**E | {"n_estimators": 0}).fit(X, Y)
lgb.LGBMRegressor(**E).fit(X, Y).predict(X[:, :2])
lgb.LGBMRegressor(**E).fit(FRAME, Y).predict(FRAME[[*"bacd"]], validate_features=True)
lgb.LGBMClassifier(**E).fit(X, Y)
lgb.LGBMClassifier(**E).fit(X, YES, eval_set=[(X, KINDS)])
lgb.LGBMClassifier(**E).fit(FRAME, YES).predict_proba(FRAME.add_prefix("x"), validate_features=True)
lgb.LGBMRanker(**E).fit(X, KINDS)
lgb.LGBMRanker(**E).fit(X, KINDS, group=GROUP, eval_X=X[:9], eval_y=KINDS[:9])
# Plots
lgb.plot_importance(X)
lgb.plot_importance(model(), xlim=3)
lgb.plot_split_value_histogram(model(), 3)
lgb.plot_metric({})
lgb.plot_metric(X)
lgb.plot_tree(model(), tree_index=9)
lgb.create_tree_digraph(model(), example_case=X)
""")

# The keys are the first cells of the manual's table of what differs.
DIFFERENT = {
    "A Dataset's methods before `construct`": lines("""
data().num_data()
data().get_field("label")
data().get_weight()
"""),
    "`get_position`": lines("""
data(position=KINDS + 5).construct().get_field("position")
data(position=KINDS).construct().get_position()
"""),
    "`get_label`, `get_weight`": lines("""
data(label=Y / 3).construct().get_label()
lgb.Dataset(X, params=P).construct().get_label()
data(weight=np.ones(ROWS)).construct().get_weight()
full().construct().set_weight(None).get_weight()
"""),
    "`subset`": lines("""
data().subset([1]).data
data(position=KINDS).construct().subset([1]).construct().get_position()
"""),
    "`add_features_from`": lines("""
data(FRAME).construct().add_features_from(data(FRAME).construct()).get_feature_name()
data().construct().add_features_from(data().construct()).get_feature_name()
"""),
    "`save_binary`": lines("""
data().save_binary("saved.bin"); Path("saved.bin").is_dir()
data().save_binary("saved.bin"); data(X[:9], Y[:9]).save_binary("saved.bin")
"""),
    "Arguments that LightGBM ignores": lines("""
data(categorical_feature=(2,)).construct().feature_num_bin(2)
data().subset([1, 2]).set_weight([2, 3]).construct().get_field("weight")
trained(P | {"is_training_metric": True}).best_score
"""),
    "Arguments that LightGBM refuses": lines("""
trained(P | {"early_stopping_round": "3"}).best_iteration
crossed(folds=None).keys()
model().predict(data(), num_iteration=0)
"""),
    "Mistakes that LightGBM passes over": lines("""
trained(P | {"seed": 2**40})
model().predict(X, pred_leaf=True, pred_contrib=True)
lgb.LGBMRegressor(**E).fit(X, Y, eval_X=X[:9], eval_y=Y[:9], eval_sample_weight=[W[:9], W[:9]])
lgb.LGBMRegressor(**E).fit(X, Y, np.zeros(ROWS))
d = data(); lgb.train(P, d, 1, [data(reference=d), data(reference=d)], ["a", "a"])
data().subset([1, 1]).construct().num_data()
data(group=[0, ROWS]).construct().get_group()
data(label=Y * np.inf).construct()
"""),
    "`params`": lines("""
lgb.Booster({"eta": 0.5}, model_str=model().model_to_string()).params["learning_rate"]
d = data(); lgb.train(P, d, 1); d.params
trained(P | {"unheard_of": 1}).params
"num_threads" in lgb.Booster(model_str=trained().model_to_string()).params
"""),
    "`pandas_categorical`": lines("trained(table=FRAME).pandas_categorical"),
    "`feature_name`, `dump_model`": lines("""
trained(table=FRAME.add_suffix(" x")).feature_name()
trained().dump_model()["feature_infos"]
"""),
    "Metrics": lines("""
type(trained().best_score["valid_0"]["l2"])
type(trained().best_score["valid_0"])
lgb.Booster(P, data()).eval_train()
"""),
    "A callback's `env`": lines("""
trained(callbacks=[lambda env: env.evaluation_result_list.append(lgb.EvalResult("v", "m", 1.0, True))]).best_score
seen(lambda env: env.iteration, crossed, init_model=model())
seen(lambda env: env.model.update())
seen(lambda env: env.model.eval(data(reference=env.model.train_set), "new"))
"""),
    "`cv`": lines("""
crossed(folds=None, stratified=False)
seen(lambda env: env.model.boosters[0].reset_parameter({"eta": 0.5}).num_trees(), crossed)
"""),
    "`predict`": lines('model("binary").predict(FRAME[[*"bacd"]])'),
    "`save_model`, `model_from_string`": lines("""
model().model_to_string(1, 3)
b = trained(P | {"early_stopping_round": 5}); b.model_from_string(b.model_to_string()).best_iteration
"""),
    "Estimators": lines("""
lgb.LGBMRegressor(**E).fit(FRAME, Y).feature_names_in_
lgb.LGBMClassifier(objective="multiclass", **E).fit(X, YES)
"""),
    "Dask estimators": lines("[*inspect.signature(lgb.DaskLGBMRegressor.fit).parameters]"),
    "`plot_tree`, `create_tree_digraph`": lines("lgb.create_tree_digraph(model()).body"),
    "`refit`": lines("""
model().refit(FRAME, W).feature_name()
model("binary").refit(FRAME, np.ones(ROWS)).predict(FRAME)
"""),
    "`reset_parameter`": lines("""
stepped().reset_parameter({"feature_contri": [0, 1, 1, 1]}).update()
stepped(P | {"boosting": "dart"}).reset_parameter({"drop_rate": 0.5}).update()
"""),
    "`update`": lines("""
b = trained(P | {"boosting": "dart", "drop_rate": 1, "skip_drop": 0}, keep_training_booster=True); b.update();
    b.predict(X)
"""),
    "`set_network`": lines("""
model().set_network("")
"""),
}
