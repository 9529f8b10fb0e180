"""A scikit-learn estimator around `fit`. It needs an extra: in a clone, `pip install '.[sklearn]'`."""

import copy
from typing import Any, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, TransformerMixin
    from sklearn.utils.validation import check_is_fitted
except ImportError as error:
    raise ImportError(
        "ebmjax.sklearn needs scikit-learn. In a clone of ebmjax, run: pip install '.[sklearn]'"
    ) from error

from .engine.host import Seed
from .errors import InputError
from .fitting import Fit, fit
from .models import RBM

__all__ = ["EnergyModel"]


class EnergyModel(TransformerMixin, BaseEstimator):
    """A model of the rows of X; or, if it is conditional like `crf`, of the labels y given the features X.

    The arguments are `ebmjax.fit`'s, and `options` holds any others of them. After `fit`, `result_` is the `Fit`.
    `score` is the mean log pseudolikelihood of a row, which compares across estimators and penalties.

    >>> import ebmjax as ebm
    >>> table = ebm.rochdale()
    >>> model = EnergyModel(l2=1.0).fit(table.drop(columns="count"), counts=table["count"])
    >>> model.result_.status
    'converged'
    """

    def __init__(
        self,
        model: Any = "ising",
        estimator: Any = "pl",
        *,
        l2: Any = None,
        l1: Any = None,
        missing: str = "drop",
        levels: Any = None,
        model_options: Any = None,
        options: Any = None,
        seed: Seed = 0,
    ) -> None:
        self.model = model
        self.estimator = estimator
        self.l2 = l2
        self.l1 = l1
        self.missing = missing
        self.levels = levels
        self.model_options = model_options
        self.options = options
        self.seed = seed

    def __sklearn_clone__(self) -> Self:
        """scikit-learn's own clone, but sharing the arguments, since a copy of a model would be compiled again."""
        arguments = self.get_params(deep=False)
        without_arguments = copy.copy(self).set_params(**dict.fromkeys(arguments))
        return super(EnergyModel, without_arguments).__sklearn_clone__().set_params(**arguments)

    @property
    def _conditional(self) -> bool:
        return self.model.lower() == "crf" if isinstance(self.model, str) else getattr(self.model, "conditional", False)

    def _roles(self, X: Any, y: Any) -> tuple[Any, Any]:
        """The table, and what it is conditioned on."""
        if self._conditional and y is None:
            raise InputError("This model is conditional: pass the features as X and the labels as y.")
        return (y, X) if self._conditional else (X, None)

    @property
    def _result(self) -> Fit:
        check_is_fitted(self)
        return self.result_

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, counts: Any = None, clusters: Any = None) -> Self:
        """`sample_weight` is `fit`'s `weights`. An unconditional model ignores y."""
        data, features = self._roles(X, y)
        settings = {name: getattr(self, name) for name in ("l2", "l1", "missing", "levels", "model_options", "seed")}
        rows = {"y": features, "weights": sample_weight, "counts": counts, "clusters": clusters}
        self.result_: Fit = fit(self.model, data, self.estimator, **(settings | rows | dict(self.options or {})))
        self.n_features_in_ = np.shape(X)[1]
        if all(isinstance(name, str) for name in getattr(X, "columns", [None])):
            self.feature_names_in_ = np.array(X.columns, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def score_samples(self, X: Any, y: Any = None) -> np.ndarray:
        """Each row's log pseudolikelihood, and NaN for an incomplete row."""
        return self._result.score(*self._roles(X, y))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean of `score_samples` over the complete rows."""
        scores = self.score_samples(X, y)
        whole = ~np.isnan(scores)
        return float(
            np.average(scores[whole], weights=None if sample_weight is None else np.asarray(sample_weight)[whole])
        )

    def transform(self, X: Any) -> np.ndarray:
        """An RBM's hidden activations, or else the probability of each state but a column's first.

        That is given the rest of the row, or in a conditional model given the features.
        """
        result = self._result
        if isinstance(result.model, RBM):
            x = result.encode(X).astype(float)
            return np.asarray(result.model.hidden_probabilities(result.params, np.where(x < 0, np.nan, x)), float)
        p = result.marginals(X) if self._conditional else result.conditionals(X)
        return p[:, :, 1:][:, np.arange(1, p.shape[2]) < np.array(result.model.sizes)[:, None]]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of `transform`'s columns."""
        result = self._result
        if isinstance(result.model, RBM):
            return np.array([f"h{k}" for k in range(result.model.hidden)], object)
        return np.array([f"{name}={level}" for name, levels in result.coding.items() for level in levels[1:]], object)

    def predict(self, X: Any) -> np.ndarray:
        """The jointly most probable labels given the features; or if the model has none, X with its gaps filled."""
        return (self._result.predict(X) if self._conditional else self._result.predict(clamp=X)).to_numpy()
