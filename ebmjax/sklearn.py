"""A scikit-learn estimator around `fit`. It needs an extra: in a clone, `pip install '.[sklearn]'`."""

import copy
from typing import Any, Self

import numpy as np
import pandas as pd

try:
    from sklearn.base import BaseEstimator, TransformerMixin
    from sklearn.utils.validation import check_is_fitted
except ImportError as error:
    raise ImportError(
        "ebmjax.sklearn needs scikit-learn. In a clone of ebmjax, run: pip install '.[sklearn]'"
    ) from error

from .api import fit
from .data.coding import observed_levels
from .data.columns import Sheet, pooled
from .data.roles import apply_na
from .errors import InputError, listing
from .fitting import Fit
from .io import read_table
from .models import RBM
from .pandas_labels import check_same_rows
from .runtime.host import Seed
from .runtime.packed_y import is_pytree

__all__ = ["EnergyModel"]


class EnergyModel(TransformerMixin, BaseEstimator):
    """A model of the rows of X; or, if it is conditional like `crf`, of the labels y given the features X.

    The arguments are `ebmjax.fit`'s, and `options` holds its other keywords. After `fit`, `result_` is the `Fit`.
    `score` is the mean log pseudolikelihood of a row, which compares across estimators and penalties. Among the
    `options`, a conditional model's `validation` rows are the pair `(X, y)`.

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
        """Clone as scikit-learn does, but share the arguments, since a copy of a model would be compiled again."""
        arguments = self.get_params(deep=False)
        without_arguments = copy.copy(self).set_params(**dict.fromkeys(arguments))
        return super(EnergyModel, without_arguments).__sklearn_clone__().set_params(**arguments)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = not self._conditional  # a prediction needs all of a row's features
        tags.input_tags.sparse = True
        tags.target_tags.required = self._conditional
        return tags

    def _more_tags(self) -> dict[str, bool]:
        """The tags as scikit-learn read them before version 1.6."""
        return {"allow_nan": not self._conditional, "requires_y": self._conditional}

    @property
    def _conditional(self) -> bool:
        """Whether the model is one of the labels y given the features X."""
        if isinstance(self.model, str):
            return self.model.lower() == "crf"
        return getattr(self.model, "conditional", False)

    def _roles(self, X: Any, y: Any) -> tuple[Any, Any]:
        """The table that is modelled, and the features that it is conditioned on, if any."""
        if self._conditional and y is None:
            raise InputError("This model is conditional: pass the features as X and the labels as y.")
        if self._conditional and is_pytree(X):
            raise InputError("scikit-learn needs X as one table. For a dict or a tuple of arrays, use ebmjax.fit.")
        return (y, X) if self._conditional else (X, None)

    def _result_for(self, X: Any) -> Fit:
        """The fit, after a check that X has as many columns. The columns of a DataFrame are matched later, by name."""
        check_is_fitted(self)
        is_by_name = hasattr(X, "columns") and hasattr(self, "feature_names_in_")
        if not is_by_name and np.ndim(X) == 2 and np.shape(X)[1] != self.n_features_in_:
            raise InputError(
                f"X has {np.shape(X)[1]} features, but EnergyModel is expecting {self.n_features_in_} features."
            )
        return self.result_

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        counts: Any = None,
        clusters: Any = None,
        weights: Any = None,
    ) -> Self:
        """Fit the model. An unconditional one ignores y. `counts`, `clusters` and `weights` are `ebmjax.fit`'s.

        `sample_weight` multiplies each row's loss and is not rescaled, so larger weights make a penalty count for less.
        Whole numbers repeat the rows, as `counts` does. Fractions cannot be repeats, so each row is then one cluster,
        which gives the standard errors of sampling weights. Pass a survey's weights as `weights`, since repeating its
        rows would make the standard errors too small.
        """
        data, features = self._roles(X, y)
        if sample_weight is not None:
            has_fractions = (np.asarray(sample_weight, float) % 1 > 0).any()
            if has_fractions and counts is None and clusters is None:
                clusters = np.arange(np.shape(X)[0])
            counts = _times_sample_weight(counts, sample_weight)
        settings = {name: getattr(self, name) for name in ("l2", "l1", "missing", "levels", "model_options", "seed")}
        settings |= {"y": features, "weights": weights, "counts": counts, "clusters": clusters}
        settings |= dict(self.options or {})
        if self._conditional and isinstance(settings.get("validation"), tuple):
            settings["validation"] = settings["validation"][::-1]  # `fit` takes the labels first.
        if self._conditional and isinstance(self.model, str) and settings["levels"] is None:
            settings["levels"] = _shared_levels(apply_na(read_table(data), settings.get("na")))
        self.result_: Fit = fit(self.model, data, self.estimator, **settings)
        self._input_names = _column_names(X)
        self._offered_names = self.result_.recipe.problem.table.offered
        self.n_features_in_ = np.shape(X)[1]
        if all(isinstance(name, str) for name in getattr(X, "columns", [None])):
            self.feature_names_in_ = np.array(X.columns, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def score_samples(self, X: Any, y: Any = None) -> np.ndarray:
        """Each row's log pseudolikelihood, and NaN for an incomplete row."""
        return self._result_for(X).score(*self._roles(X, y))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean of `score_samples` over the complete rows."""
        check_same_rows(X=X, sample_weight=sample_weight)
        scores = self.score_samples(X, y)
        is_complete = ~np.isnan(scores)
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_complete]
        return float(np.average(scores[is_complete], weights=weights))

    def transform(self, X: Any) -> np.ndarray:
        """An RBM's hidden activations, or else the probability of each state but a column's first.

        The probabilities are given the rest of the row, or in a conditional model given the features.
        """
        result = self._result_for(X)
        if isinstance(result.model, RBM):
            x = result.encode(X).astype(float)
            return np.asarray(result.model.hidden_probabilities(result.params, np.where(x < 0, np.nan, x)), float)
        p = result.marginals(X) if self._conditional else result.conditionals(X)
        is_state = np.arange(1, p.shape[2]) < np.array(result.model.sizes)[:, None]
        return p[:, :, 1:][:, is_state]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of `transform`'s columns. `input_features` names those of X."""
        check_is_fitted(self)
        result = self.result_
        renamed = {}
        if input_features is not None:
            self._check_input_features(list(input_features))
            renamed = {} if self._conditional else dict(zip(self._input_names, input_features, strict=True))
        if isinstance(result.model, RBM):
            return np.array([f"h{k}" for k in range(result.model.hidden)], object)
        columns = result.coding.items()
        return np.array(
            [f"{renamed.get(name, name)}={level}" for name, levels in columns for level in levels[1:]], object
        )

    def _check_input_features(self, names: list[Any]) -> None:
        """Refuse names that are not those of X. scikit-learn's checks expect the first words of these messages."""
        if names != list(getattr(self, "feature_names_in_", names)):
            raise InputError(
                f"input_features is not equal to feature_names_in_, which are {listing(self.feature_names_in_)}."
            )
        if len(names) != self.n_features_in_:
            raise InputError(
                f"input_features should have length equal to number of features ({self.n_features_in_}), got "
                f"{len(names)}."
            )

    def predict(self, X: Any) -> np.ndarray:
        """The jointly most probable labels given the features; or if the model has none, X with missing cells filled.

        A column of X that the fit left out, as it does a constant one, is returned as it is.
        """
        result = self._result_for(X)
        if self._conditional:
            return result.predict(X).to_numpy()
        filled = result.predict(clamp=X)
        if len(self._offered_names) > len(result.coding):
            given = pd.DataFrame(X.toarray() if hasattr(X, "toarray") else X).set_axis(_column_names(X), axis=1)
            for place, name in enumerate(self._offered_names):
                if name not in result.coding:
                    filled.insert(place, name, given[name].to_numpy())
        names = _column_names(X)
        return (filled[names] if set(names) == set(filled.columns) else filled).to_numpy()


def _column_names(X: Any) -> list[str]:
    """The names that a fit gives to the columns of X."""
    return read_table(X.head(1) if hasattr(X, "head") else np.zeros((1, np.shape(X)[1]))).names


def _times_sample_weight(counts: Any, sample_weight: Any) -> Any:
    """Each row's count, multiplied by its sample weight."""
    if counts is None:
        return sample_weight
    if np.shape(counts) != np.shape(sample_weight):
        raise InputError("With sample_weight, counts must also be one number for each row.")
    check_same_rows(sample_weight=sample_weight, counts=counts)
    return np.multiply(counts, sample_weight)


def _shared_levels(labels: Sheet) -> list[Any] | None:
    """The two values that all labels take, if there are two. Declaring them keeps a constant label in the model."""
    levels = observed_levels(pooled(labels.columns), slice(None))
    return levels if len(levels) == 2 else None
