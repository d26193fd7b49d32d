"""The estimators of `lightgbm.dask`: the ordinary ones, but training on the default dask client if given none."""

import inspect
from typing import Any, ClassVar, Self

from sklearn.utils.validation import check_is_fitted

from oocgbm.errors import ParameterError
from oocgbm.sklearn import LGBMClassifier, LGBMModel, LGBMRanker, LGBMRegressor

__all__ = ["DaskLGBMClassifier", "DaskLGBMRanker", "DaskLGBMRegressor"]


class _OnACluster(LGBMModel):
    _local_class: ClassVar[type[LGBMModel]]
    client: Any

    def __init__(self, *, client: Any = None, **kwargs: Any) -> None:
        super().__init__(client=client, **kwargs)

    @property
    def client_(self) -> Any:
        """The dask client: `client`, or else the default one."""
        check_is_fitted(self)
        return self.client or _default_client()

    def to_local(self) -> Any:
        """Return the ordinary estimator with this one's parameters and model, and without a client."""
        local: Any = object.__new__(self._local_class)
        local.__dict__.update(vars(self), _keywords=tuple(name for name in self._keywords if name != "client"))
        del local.client
        return local

    def _fit(self, arguments: dict[str, Any], settings: dict[str, Any] | None = None, client: Any = None) -> Self:
        if self.client is None and (getattr(self, "scheduler", None) or getattr(self, "num_workers", None)):
            return super()._fit(arguments, settings)
        client = self.client or _default_client()
        with client.as_current():  # Labels and weights may be persisted on this client, which need not be the default.
            return super()._fit(arguments, settings, client)


def _default_client() -> Any:
    from distributed import default_client

    try:
        return default_client()
    except ValueError:
        raise ParameterError("there is no dask client: start a distributed.Client, or give one as client=") from None


def _with_client(signature: inspect.Signature) -> inspect.Signature:
    *named, keywords = signature.parameters.values()
    client = inspect.Parameter("client", inspect.Parameter.KEYWORD_ONLY, default=None)
    return signature.replace(parameters=[*named, client, keywords])


# scikit-learn reads the defaults from the signature, to print only the parameters that were changed.
vars(_OnACluster.__init__)["__signature__"] = _with_client(inspect.signature(LGBMModel.__init__))


class DaskLGBMClassifier(LGBMClassifier, _OnACluster):
    """`LGBMClassifier` on a dask cluster: `client`, or else dask's default client."""

    _local_class = LGBMClassifier


class DaskLGBMRanker(LGBMRanker, _OnACluster):
    """`LGBMRanker` on a dask cluster: `client`, or else dask's default client."""

    _local_class = LGBMRanker


class DaskLGBMRegressor(LGBMRegressor, _OnACluster):
    """`LGBMRegressor` on a dask cluster: `client`, or else dask's default client."""

    _local_class = LGBMRegressor
