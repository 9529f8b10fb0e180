"""Fitted latent classes, with or without covariates."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data.identifiers import identifying_columns
from ...data.roles import check_rows
from ...errors import InputError, plural
from ...fitting.result.prediction import decode, encode_features
from ...io.files import read_new_rows
from ...pandas_labels import is_pandas
from ...results.estimates import Section, read_only
from ...runtime.host import Seed, on_host
from ...runtime.progress import with_progress
from ..em.likelihoods import Likelihood, hidden_states, row_scores
from ..em.parameters import parameters
from ..em.regression import RegressionLikelihood, class_priors
from ..graphs.distribution import Tables, sample
from .classification import Classified

if TYPE_CHECKING:
    import pandas as pd


class ClassFit(Classified):
    """Fitted latent classes, from the largest to the smallest.

    Attributes:
        shares: P(class), [k].
        profiles: for each column, P(level | class), [k, levels], in the order of `coding`.
    """

    _kind = "classes"
    _state_noun = "class"

    def _title(self) -> str:
        return "1 latent class" if self._k == 1 else f"{self._k} latent classes"

    @property
    def _index(self) -> dict[Any, np.ndarray]:
        """The positions in θ of each table's entries."""
        return parameters(self.graph).index

    @property
    def shares(self) -> np.ndarray:
        return self.tables[next(iter(self.graph.hidden))]

    @property
    def profiles(self) -> dict[str, np.ndarray]:
        return {item: self.tables[item] for item in self.coding}

    def profile_table(self, *, se: bool = False) -> "pd.DataFrame":
        """P(level | class), with a row for each item and level, and a column for each class.

        With `se`, the table holds the standard errors instead.
        """
        import pandas as pd

        answers = [(item, level) for item, levels in self.coding.items() for level in levels]
        places = np.hstack([self._index[item] for item in self.coding]).T
        index = pd.MultiIndex.from_tuples(answers, names=["item", "level"])
        return self._frame_at(se, places, index, self.titles)

    def _sections(self) -> Iterator[Section]:
        labels, places = shown_answers(self)
        places = np.vstack([self._index[next(iter(self.graph.hidden))], places])
        yield Section("Each class's share and answers", places, labels=(["share", *labels], self.titles))

    @with_progress
    def posteriors(self, data: Any) -> np.ndarray:
        """P(class | the row), [N, k]."""
        return self._infer(hidden_states, self.encode(data), maximise=False)[0]

    def predict(self, data: Any) -> np.ndarray:
        """Each row's most probable class, [N]."""
        return self.posteriors(data).argmax(axis=1)

    def posterior_table(self, data: Any, **covariates: Any) -> "pd.DataFrame":
        """Each row's most probable `class`, its posteriors `p0`, `p1`…, and the columns that identify it.

        Those columns are the fit's `id`, and any other outside the model that looks like an identifier or a time.
        """
        import pandas as pd

        sheet = read_new_rows(data, self.coding)
        posteriors = self.posteriors(sheet, **covariates)
        frame = pd.DataFrame(posteriors, sheet.index, [f"p{number}" for number in range(self._k)])
        classes = np.where(np.isnan(posteriors[:, 0]), np.nan, posteriors.argmax(axis=1))
        frame.insert(0, "class", pd.array(classes, "Int64"))
        used = self.coding if self._settings["named"] else sheet.names
        for name, cells in identifying_columns(sheet, used, self._settings.get("id", ())).items():
            frame.insert(frame.shape[1], f"{name}_" if name in frame else name, cells)
        return frame

    @on_host()
    def sample(self, n: int, *, seed: Seed = 0) -> "pd.DataFrame":
        """Rows drawn from the fitted classes, as labels."""
        return decode(self.coding, sample(self.graph, self.tables, n, seed=seed).to_numpy())


class ClassRegression(ClassFit):
    """Latent classes whose shares depend on covariates.

    Its methods read the covariates from a table's columns, or take them as `y`. A row that lacks one gets NaN.

    Attributes:
        features: the covariates' names, with an indicator for each category after a column's first.
        coefficients: [k − 1, 1 + F], the intercept and slopes of each later class's log-odds against class 0.
        shares: the mean of P(class | y) over the fitted rows. `sample` draws from these.
    """

    _kind = "class regression"

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(self._settings["features"])

    @cached_property
    def _in_original_units(self) -> RegressionLikelihood:
        """The likelihood for covariates in their original units, in which the coefficients are reported."""
        return RegressionLikelihood.of(self.graph, np.zeros(len(self.features)), np.ones(len(self.features)))

    @property
    def _index(self) -> dict[Any, np.ndarray]:
        return self._in_original_units.layout.index

    @property
    def _is_coefficient(self) -> np.ndarray:
        return np.arange(len(self.theta)) >= len(self._in_original_units.layout.block)

    @property
    def _scientific(self) -> np.ndarray:
        return self._is_coefficient

    @cached_property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        (hidden,) = self.graph.hidden
        terms = ["(intercept)", *self.features]
        coefficients = (f"{hidden}={number}~{term}" for number in range(1, self._k) for term in terms)
        return *self._in_original_units.layout.names(self.coding), *coefficients

    @property
    def size(self) -> int:
        return self.graph.size + (self._k - 1) * len(self.features)

    @cached_property
    def tables(self) -> Tables:
        """The shares, and each item's table."""
        items = {item: read_only(self.theta[places]) for item, places in self._index.items()}
        return {next(iter(self.graph.hidden)): read_only(np.array(self._settings["shares"])), **items}

    @property
    def coefficients(self) -> np.ndarray:
        return self._in_original_units.layout.coefficients(self.theta)

    def _title(self) -> str:
        return f"{super()._title()}, regressed on {plural(len(self.features), 'covariate')}"

    def to_dict(self, level: float = 0.95, *, se: bool = True) -> dict[str, np.ndarray]:
        columns = super().to_dict(level, se=se)
        if not se:
            return columns
        z = np.where(self._is_coefficient, self.theta, np.nan) / np.where(self.se > 0, self.se, np.nan)
        p = self.reference.p(z)
        return {"estimate": self.theta, "se": self.se, "z": z, "p": p, **columns}

    def coefficient_table(self, level: float = 0.95) -> "pd.DataFrame":
        """A row per coefficient: `estimate`, `se`, `z`, `p`, `lower`, `upper`, and the `odds_ratio` exp(estimate)."""
        frame = self.to_frame(level)[self._is_coefficient].drop(columns="boundary")
        return frame.assign(odds_ratio=np.exp(frame["estimate"].clip(upper=700)))

    def _sections(self) -> Iterator[Section]:
        yield Section("Log-odds of each class against class 0", np.flatnonzero(self._is_coefficient))
        labels, places = shown_answers(self)
        titles = [f"{title}: {share:.1%}" for title, share in zip(self.titles, self.shares, strict=True)]
        yield Section("Each class's answers", places, labels=(labels, titles))

    def _likelihood_and_theta(self) -> tuple[Likelihood, np.ndarray]:
        return self._in_original_units, np.array(self.theta)

    def _covariates(self, y: Any) -> np.ndarray:
        """Covariates [N, F], from numbers in the order of `features`, or from a table that names them."""
        is_array = hasattr(y, "ndim") and not hasattr(y, "columns")
        if not is_array and not isinstance(y, list | tuple):
            return encode_features(self.features, self._settings, y).astype(float)
        try:
            values = np.asarray(y, float).reshape(len(y), -1)
        except (TypeError, ValueError):
            values = np.zeros((0, 0))
        if values.shape[1] != len(self.features):
            raise InputError(f"y must be a table of the covariates, or have a column for each of {self.features}.")
        return values

    def _given_covariates(self, function: Any, data: Any, y: Any, **options: Any) -> np.ndarray:
        """What `function` infers for each row from its answers and covariates, or NaN where it lacks a covariate."""
        sheet = read_new_rows(data, self.coding)
        x = self.encode(sheet)
        for labelled in y.values() if isinstance(y, Mapping) else [y]:
            if is_pandas(labelled):
                check_rows(sheet, labelled, labelled.shape, "y")
        y = self._covariates(sheet if y is None else y)
        if len(y) != len(x):
            raise InputError(f"y has {plural(len(y), 'row')}, but the table has {len(x):,}.")
        values = self._infer(function, self._in_original_units.data(x, np.nan_to_num(y)), **options)
        values = np.array(values[0] if isinstance(values, list) else values, float)
        values[np.isnan(y).any(axis=1)] = np.nan
        return values

    def priors(self, y: Any) -> np.ndarray:
        """P(class | the covariates alone), [N, k]."""
        return np.exp(class_priors(self.coefficients, self._covariates(y)))

    @with_progress
    def posteriors(self, data: Any, y: Any = None) -> np.ndarray:
        """P(class | the row's answers and covariates), [N, k]."""
        return self._given_covariates(hidden_states, data, y, maximise=False)

    def predict(self, data: Any, y: Any = None) -> np.ndarray:
        """Each row's most probable class, [N], and −1 where it lacks a covariate."""
        posteriors = self.posteriors(data, y)
        return np.where(np.isnan(posteriors[:, 0]), -1, posteriors.argmax(axis=1))

    @with_progress
    def score(self, data: Any, y: Any = None) -> np.ndarray:
        """Each row's log-likelihood given its covariates, [N], with its missing answers summed out."""
        return self._given_covariates(row_scores, data, y)


def shown_answers(fit: ClassFit) -> tuple[list[str], np.ndarray]:
    """The labels of the answers that summaries and plots show, and their probabilities' places in θ, [answers, k].

    An item with two levels shows only its second, since the first's probability follows from it.
    """
    labels = []
    places = []
    for item, levels in fit.coding.items():
        first_shown = 0 if len(levels) > 2 else 1
        for state in range(first_shown, len(levels)):
            labels.append(f"{item} = {levels[state]}")
            places.append(fit._index[item][:, state])
    return labels, np.array(places)
