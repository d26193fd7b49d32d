"""The Dask estimators, on a cluster of real processes, against LightGBM in one process."""

import pickle

import dask.array
import dask.dataframe
import lightgbm
import numpy as np
import pytest
import scipy.sparse
from distributed import Client
from sklearn.base import clone

import oocgbm
from both_libraries import GROUP, KINDS, SCORES, TOWNS, E, W, X, Y, difference

CHUNKS = (tuple(GROUP), 4)
WORDS = np.array(["low", "middle", "high"])[KINDS]


def lazy(values):
    """Matrices, frames and the other columns are each cut in another way."""
    if hasattr(values, "columns"):
        return dask.dataframe.from_pandas(values, npartitions=3)
    if scipy.sparse.issparse(values):
        return dask.array.from_array(values.toarray(), CHUNKS).map_blocks(scipy.sparse.csr_matrix)
    return dask.array.from_array(np.asarray(values), CHUNKS if np.shape(values) == X.shape else 70)


CASES = {
    "array": ("Regressor", X, Y, {"sample_weight": W, "init_score": W}),
    "sparse": ("Regressor", scipy.sparse.csr_matrix(X), Y, {}),
    "frame": ("Classifier", TOWNS, WORDS, {"init_score": SCORES}),
    "ranking": ("Ranker", X, KINDS, {"group": GROUP}),
}


@pytest.mark.filterwarnings("ignore:The argument 'eval_set'")
@pytest.mark.parametrize(("kind", "table", "labels", "columns"), CASES.values(), ids=CASES)
def test_the_model_is_lightgbms(kind, table, labels, columns, client):
    def fitted(estimator, wrap):
        given = {name: wrap(values) for name, values in columns.items()}
        validation = {f"eval_{name}": [wrap(values)] for name, values in columns.items()}
        eval_set = [(wrap(table.copy()), wrap(labels.copy()))]
        return estimator.fit(wrap(table), wrap(labels), eval_set=eval_set, **given, **validation)

    settings = E | {"min_data_per_group": 5}
    ours = fitted(clone(getattr(oocgbm, f"DaskLGBM{kind}")(client=client, **settings)), lazy)
    theirs = fitted(getattr(lightgbm, f"LGBM{kind}")(**settings), lambda values: values)
    assert (ours.client_, len(ours.booster_.report["workers"]) > 0) == (client, True)
    assert difference(ours.evals_result_, theirs.evals_result_) is None
    calls = [("predict", {}), ("predict", {"pred_leaf": True}), *[("predict_proba", {})] * (kind == "Classifier")]
    for method, options in calls:
        predictions = getattr(ours, method)(lazy(table), **options)
        assert isinstance(predictions, dask.array.Array)
        assert difference(client.compute(predictions).result(), getattr(theirs, method)(table, **options)) is None

    local, restored = ours.to_local(), pickle.loads(pickle.dumps(ours))
    assert (type(local), type(ours.to_lightgbm())) == (getattr(oocgbm, f"LGBM{kind}"), type(theirs))
    assert ("client" in local.get_params(), restored.client, ours.client) == (False, None, client)
    for model in (local, restored, ours.to_lightgbm()):
        assert difference(model.predict(table), theirs.predict(table)) is None


def test_persisted_series_of_a_client_that_is_not_the_default(client):
    frame = client.persist(dask.dataframe.from_pandas(TOWNS.assign(y=Y, w=W), npartitions=4))
    ours = oocgbm.DaskLGBMRegressor(client=client, **E).fit(frame[list("abcd")], frame["y"], frame["w"])
    theirs = lightgbm.LGBMRegressor(**E).fit(TOWNS, Y, W)
    assert difference(ours.to_local().predict(TOWNS), theirs.predict(TOWNS)) is None


def test_the_default_client_is_used_and_not_kept(client):
    model = oocgbm.DaskLGBMRegressor(**E | {"n_estimators": 30, "learning_rate": 1})
    with pytest.raises(oocgbm.ParameterError, match="there is no dask client"):
        model.fit(lazy(X), lazy(Y))
    with Client(client.scheduler.address) as default:
        model.fit(lazy(X), lazy(Y), eval_X=lazy(X), eval_y=lazy(Y[::-1]), callbacks=[oocgbm.early_stopping(1)])
        assert (model.client_, model.client) == (default, None)
        assert model.score(lazy(X), lazy(Y)) == model.to_local().score(X, Y)
    assert model.booster_.report["workers"]
    assert 0 < model.best_iteration_ < 30
