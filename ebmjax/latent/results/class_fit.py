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
from ..em.likelihoods import Likelihood, hidden_states, row_scores
from ..em.parameters import parameters
from ..em.regression import RegressionLikelihood, class_priors
from ..graphs.distribution import Tables, sample
from .classification import Classified, class_titles

if TYPE_CHECKING:
    import pandas as pd


class ClassFit(Classified):
    """Fitted latent classes, from the largest to the smallest.

    Attributes:
        shares: P(class), [k].
        profiles: for each column, P(level | class), [k, levels], in the order of `coding`.
    """

    _kind = "classes"
    _noun = "class"

    def _title(self) -> str:
        return "1 latent class" if self._count == 1 else f"{self._count} latent classes"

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
        """P(level | class), with a row for each item and level and a column for each class; or with `se` its errors."""
        import pandas as pd

        answers = [(item, level) for item, levels in self.coding.items() for level in levels]
        places = np.hstack([self._index[item] for item in self.coding]).T
        return self._matrix_of(
            se, places, pd.MultiIndex.from_tuples(answers, names=["item", "level"]), class_titles(self)
        )

    def _sections(self) -> Iterator[Section]:
        labels, places = shown_answers(self)
        places = np.vstack([self._index[next(iter(self.graph.hidden))], places])
        yield Section("Each class's share and answers", places, labels=(["share", *labels], class_titles(self)))

    def posteriors(self, data: Any) -> np.ndarray:
        """P(class | the row), [N, k]."""
        return self._infer(hidden_states, self.encode(data), best=False)[0]

    def predict(self, data: Any) -> np.ndarray:
        """Each row's most probable class, [N]."""
        return self.posteriors(data).argmax(axis=1)

    def posterior_table(self, data: Any, **covariates: Any) -> "pd.DataFrame":
        """Each row's most probable `class`, its posteriors `p0`, `p1`…, and the columns that identify it.

        Those columns are the fit's `id`, and any other outside the model that looks like an identifier or a time.
        """
        import pandas as pd

        sheet = read_new_rows(data, self.coding)
        p = self.posteriors(sheet, **covariates)
        frame = pd.DataFrame(p, sheet.index, [f"p{number}" for number in range(self._count)])
        frame.insert(0, "class", pd.array(np.where(np.isnan(p[:, 0]), np.nan, p.argmax(axis=1)), "Int64"))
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
    def _in_units(self) -> RegressionLikelihood:
        """The likelihood for covariates in the table's own units, in which the coefficients are reported."""
        return RegressionLikelihood.of(self.graph, np.zeros(len(self.features)), np.ones(len(self.features)))

    @property
    def _index(self) -> dict[Any, np.ndarray]:
        return self._in_units.layout.index

    @property
    def _is_coefficient(self) -> np.ndarray:
        return np.arange(len(self.theta)) >= len(self._in_units.layout.block)

    @property
    def _scientific(self) -> np.ndarray:
        return self._is_coefficient

    @cached_property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        (hidden,) = self.graph.hidden
        terms = ["(intercept)", *self.features]
        coefficients = (f"{hidden}={number}~{term}" for number in range(1, self._count) for term in terms)
        return *self._in_units.layout.names(self.coding), *coefficients

    @property
    def size(self) -> int:
        return self.graph.size + (self._count - 1) * len(self.features)

    @cached_property
    def tables(self) -> Tables:
        """The shares, and each item's table."""
        items = {item: read_only(self.theta[places]) for item, places in self._index.items()}
        return {next(iter(self.graph.hidden)): read_only(np.array(self._settings["shares"])), **items}

    @property
    def coefficients(self) -> np.ndarray:
        return self._in_units.layout.coefficients(self.theta)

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
        titles = [f"{title}: {share:.1%}" for title, share in zip(class_titles(self), self.shares, strict=True)]
        yield Section("Each class's answers", places, labels=(labels, titles))

    def _parameters(self) -> tuple[Likelihood, np.ndarray]:
        return self._in_units, np.array(self.theta)

    def _y(self, y: Any) -> np.ndarray:
        """Covariates [N, F], from numbers in the order of `features`, or from a table that names them."""
        if not isinstance(y, list | tuple) and not (hasattr(y, "ndim") and not hasattr(y, "columns")):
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
        y = self._y(sheet if y is None else y)
        if len(y) != len(x):
            raise InputError(f"y has {plural(len(y), 'row')}, but the table has {len(x):,}.")
        values = self._infer(function, self._in_units.data(x, np.nan_to_num(y)), **options)
        values = np.array(values[0] if isinstance(values, list) else values, float)
        values[np.isnan(y).any(axis=1)] = np.nan
        return values

    def priors(self, y: Any) -> np.ndarray:
        """P(class | the covariates alone), [N, k]."""
        return np.exp(class_priors(self.coefficients, self._y(y)))

    def posteriors(self, data: Any, y: Any = None) -> np.ndarray:
        """P(class | the row's answers and covariates), [N, k]."""
        return self._given_covariates(hidden_states, data, y, best=False)

    def predict(self, data: Any, y: Any = None) -> np.ndarray:
        """Each row's most probable class, [N], and −1 where it lacks a covariate."""
        p = self.posteriors(data, y)
        return np.where(np.isnan(p[:, 0]), -1, p.argmax(axis=1))

    def score(self, data: Any, y: Any = None) -> np.ndarray:
        """Each row's log-likelihood given its covariates, [N], with its missing answers summed out."""
        return self._given_covariates(row_scores, data, y)


def shown_answers(fit: ClassFit) -> tuple[list[str], np.ndarray]:
    """The answers that are shown, and their places in θ, [answers, k]. An item of two levels shows its second."""
    shown = [
        (f"{item} = {level}", fit._index[item][:, state])
        for item, levels in fit.coding.items()
        for state, level in enumerate(levels)
        if state or len(levels) > 2
    ]
    return [label for label, _ in shown], np.array([places for _, places in shown])
