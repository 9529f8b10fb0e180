"""Draws, probabilities, predictions and scores from a fitted model, in the labels of the table that was fitted."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from ...data import Coding
from ...data.coding import coded_answers
from ...data.columns import Sheet
from ...data.covariates import read_features
from ...data.missing import imputed
from ...data.roles import apply_na, check_rows
from ...data.selection import match_sites
from ...engine.reduction import map_rows
from ...errors import InputError, collected_warnings, unknown, warn
from ...estimators import Estimator, conditionals, loss
from ...estimators.row import Row
from ...estimators.sampled_likelihood import minus_energy
from ...io import read_table
from ...io.files import read_new_rows
from ...models import Model
from ...models.copies import frozen_model
from ...models.offsets import finite
from ...pandas_labels import check_same_rows, covariate_values, in_order, is_pandas
from ...runtime.packed_y import is_pytree, labelled_leaf, packed
from ...runtime.precision import precision, working_dtype
from ...runtime.progress import stage, with_progress
from ...sampling import Approximation, entropy, log_partition, marginals, most_probable, sample
from ...sampling.known_rows import KnownRows, matching_rows_of_y
from ...sampling.observed import observed_log_sums
from ..checks.forbidden import refuse_forbidden_rows
from .incomplete_rows import observed_criteria
from .means import DRAWS, MOST_STATES, Frequencies, missed_means
from .scores import LikelihoodScores

if TYPE_CHECKING:
    import pandas as pd

_KINDS_OF_SCORE = ("pseudolikelihood", "likelihood", "criterion")


def encode(coding: Coding, settings: Mapping[str, Any], data: Any) -> np.ndarray:
    """The states [N, D] of new rows under a fit's coding. The `settings` say how the fitted table was read."""
    return _states(coding, settings, read_new_rows(data, coding))


def encode_features(features: Sequence[str], settings: Mapping[str, Any], data: Any) -> np.ndarray:
    """The covariates [N, F] of new rows, coded as a fit's `features`. The `settings` say how its table was read."""
    covariates = settings.get("covariates") or dict.fromkeys(features)
    names = list(covariates)
    sheet = _with_na(read_table(data), settings["na"], spare=names)
    values = read_features(sheet, names, covariates)[0]
    assert values is not None
    return values


def _with_na(sheet: Sheet, na: Any, spare: Sequence[str] = ()) -> Sheet:
    """The table, with a fit's codes for missing values applied. New rows may lack some columns that have codes."""
    if isinstance(na, Mapping):
        present = {"*", *(name.casefold() for name in sheet.names)}
        na = {name: codes for name, codes in na.items() if name.casefold() in present or name.isdecimal()}
    return apply_na(sheet, na, spare)


def _states(coding: Coding, settings: Mapping[str, Any], sheet: Sheet) -> np.ndarray:
    """The table's states [N, D]. Its columns are matched to the fit's by name if they can be, or else by position."""
    sheet = _with_na(sheet, settings["na"])
    by_name = settings["named"] or set(coding) <= set(sheet.names)
    # A DataFrame's columns 0, 1, 2… have no names while they are in order. They still match those numbers out of order.
    numbers = [str(site) for site in range(len(coding))]
    if not by_name and sorted(sheet.names) == sorted(numbers):
        return coded_answers(coding, sheet, [sheet.column(number) for number in numbers])
    if set(coding) == set(numbers) and sheet.index is not None:
        return coded_answers(coding, sheet, [sheet.column(number) for number in coding])
    if by_name and not settings["named"]:
        columns = [sheet.column(name) for name in coding]
    else:
        columns = list(match_sites(sheet.columns, len(coding), list(coding) if by_name else None))
    sheet.check_distinct(columns if by_name else [])
    return coded_answers(coding, sheet, columns)


def decode(coding: Mapping[str, Any], x: Any) -> "pd.DataFrame":
    """States [N, D] as a DataFrame of the coding's labels."""
    import pandas as pd

    columns = zip(coding.items(), np.atleast_2d(x).T, strict=True)
    return pd.DataFrame({name: pd.Series(labels).to_numpy()[states] for (name, labels), states in columns})


def _with_row_labels(answers: "pd.DataFrame", y: Any, clamp: Any) -> "pd.DataFrame":
    """The answers with the index of `y` or `clamp`, if that is a pandas object, so that pandas aligns their rows."""
    for given in (labelled_leaf(y), clamp):
        if is_pandas(given) and len(given) == len(answers):
            return answers.set_axis(given.index)
    return answers


class FittedModel:
    """The methods of `Fit` that use the model: draws, probabilities, predictions and scores."""

    model: Model
    estimator: Estimator | None
    theta: np.ndarray
    coding: Coding
    recipe: Any
    _settings: dict[str, Any]

    @property
    def params(self) -> Any:
        """`theta` as the model's pytree."""
        return self.model.unflatten(self.theta)

    def encode(self, data: Any) -> np.ndarray:
        """A table's labels as this fit's states, [N, D], and −1 where a cell is missing.

        Columns are matched by name. A label that the fit never saw is an error.
        """
        return encode(self.coding, self._settings, data)

    def _y(self, y: Any, data: Any = None) -> np.ndarray | None:
        """y as an array. A table that has the fit's feature columns gives them by name."""
        layout = self.model.definition.y_layout
        if layout is not None and y is not None and not is_pytree(y):
            raise layout.form_error()
        _, y = packed(self.model, y)
        y = y.toarray() if hasattr(y, "toarray") else y
        names = self.model.features
        covariates = self._settings.get("covariates") or ()
        if len(covariates) == 1 and np.ndim(y) == 1 and np.asarray(y).dtype.kind in "OU":
            y = dict.fromkeys(covariates, y)  # y holds the labels of the only covariate, which is categorical
        if y is None and data is not None and self.model.conditional and names:
            y = data
        elif not names or not (hasattr(y, "columns") or isinstance(y, Mapping | str | os.PathLike)):
            return None if y is None else np.asarray(covariate_values(self.model, y, "y"))
        values = encode_features(names, self._settings, y)
        return values[:, 0] if self._settings["scalar_y"] else values

    def _clamp(self, clamp: Any) -> np.ndarray | None:
        """The clamped states, with −1 at the free sites, from a mapping of columns to labels or from a table."""
        if not isinstance(clamp, Mapping) or any(np.ndim(value) for value in clamp.values()):
            return None if clamp is None else _states(self.coding, self._settings, read_table(clamp))
        for name in clamp.keys() - self.coding.keys():
            raise unknown("variable", name, self.coding)
        row = read_table({name: [clamp.get(name)] for name in self.coding})
        return _states(self.coding, self._settings, row)[0]

    def _query(self, function: Any, y: Any, clamp: Any, options: dict[str, Any]) -> Any:
        """Call a function of `sampling` on the fitted model, with `y` and `clamp` coded as the fit's table was."""
        check_same_rows(y=labelled_leaf(y), clamp=clamp)
        y = self._y(y)
        if self.model.features and y is not None and y.ndim and y.dtype.kind == "f" and np.isnan(y).any():
            row, *feature = np.argwhere(np.isnan(y))[0]
            name = self.model.features[feature[0] if feature and feature[0] < len(self.model.features) else 0]
            raise InputError(f"y must be finite, and row {row + 1:,} lacks {name!r}. Fill it in, or leave the row out.")
        return function(self.model, self.params, y=y, clamp=self._clamp(clamp), **options)

    def decode(self, x: Any) -> "pd.DataFrame":
        """States [N, D] as a table of this fit's labels."""
        return decode(self.coding, in_order(x, list(self.coding), "x"))

    @with_progress
    def sample(self, n: int | None = None, *, y: Any = None, clamp: Any = None, **options: Any) -> "pd.DataFrame":
        """Rows drawn from the fitted model, as labels. `options` are those of `ebmjax.sample`.

        `clamp` maps columns to the labels at which to hold them, or is a table whose missing cells are to be drawn.
        `init` is a table of rows at which chains start. A `FitWarning` says if the model misses its own table's means.
        """
        init = options.pop("init", None)
        check_same_rows(y=labelled_leaf(y), init=init)
        starts = None if init is None else self.encode(init)
        x = self._query(sample, y, clamp, {"n": n, "init": starts, **options})
        warn_of_missed_means(self, x if clamp is None and init is None else None)
        return _with_row_labels(self.decode(x), y, clamp)

    @property
    def frequencies(self) -> Frequencies | None:
        """How often each state occurs in the fitted table, or None if that is not known."""
        return None

    @cached_property
    def _draws_for_means(self) -> np.ndarray | None:
        """Draws from the fitted model. They are None if plain chains do not mix, as their means would mislead."""
        with collected_warnings() as warnings:
            x = sample(self.model, self.params, DRAWS, tempering=False)
        return None if warnings else x

    def marginals(self, y: Any = None, *, clamp: Any = None, **options: Any) -> np.ndarray:
        """P(x_i = state | y, the clamped sites): [D, max q], or [N, D, max q] for rows. See `ebmjax.marginals`."""
        return self._query(marginals, y, clamp, options)

    def predict(self, y: Any = None, *, clamp: Any = None, **options: Any) -> "pd.DataFrame":
        """The jointly most probable labels given y and the clamped sites. See `ebmjax.most_probable`."""
        return _with_row_labels(self.decode(self._query(most_probable, y, clamp, options)), y, clamp)

    def log_partition(self, y: Any = None, **options: Any) -> Approximation:
        """log Z of the fitted model. The fit's own rows are added to `init`. See `ebmjax.log_partition`."""
        y = self._y(y)
        return log_partition(self.model, self.params, y=y, **_with_known_rows(self, options, y))

    def entropy(self, y: Any = None, **options: Any) -> Approximation:
        """The fitted model's entropy, in nats. See `ebmjax.entropy`."""
        y = self._y(y)
        return entropy(self.model, self.params, y=y, **_with_known_rows(self, options, y))

    def _per_row(self, function: Any, data: Any, y: Any, takes_incomplete: bool = False) -> np.ndarray:
        """`function(x, y)` for each row of a table. It is NaN where y is missing, and by default where a cell is."""
        sheet = read_new_rows(data, self.coding)
        x = self.encode(sheet)
        given_y = y
        y = self._y(given_y, sheet)
        if y is not None:
            for labelled in given_y.values() if isinstance(given_y, Mapping) else [labelled_leaf(given_y)]:
                check_rows(sheet, labelled, y.shape, "y")
        is_usable = (x >= 0).all(axis=1) | takes_incomplete
        if y is not None:
            is_usable &= ~np.isnan(y.reshape(len(y), -1)).any(axis=1)
        if not is_usable.any():
            raise InputError("No row is complete, so there is nothing to compute.")
        with precision(working_dtype(None)):
            values = np.asarray(function(x[is_usable], None if y is None else y[is_usable]), float)
        result = np.full((len(x), *values.shape[1:]), np.nan)
        result[is_usable] = values
        return result

    @with_progress
    def conditionals(self, data: Any, y: Any = None) -> np.ndarray:
        """P(x_i = state | the row's other sites), [N, D, max q]."""
        return self._per_row(partial(conditionals, self.model, self.params), data, y)

    @with_progress
    def score(self, data: Any, y: Any = None, *, kind: str = "pseudolikelihood", **options: Any) -> np.ndarray:
        """A score for each row of a table, [N]. Higher is more probable.

        `kind` is `pseudolikelihood`, Σ_i log P(x_i | rest) in nats; `likelihood`, log P(x) in nats, where `options` go
        to `log_partition`; or `criterion`, the estimator's own m. The last two sum a row's missing cells out. If those
        are too many, or the kind is `pseudolikelihood`, an incomplete row scores NaN.

        An array of likelihoods also has `lower` and `upper`, the scores at the bounds on log Z, of which `lower` is the
        cautious one. Its `note` says what they assume, and its `error` is the largest standard error of a score.
        """
        return _scores(self, data, y, kind, options)


def _with_known_rows(
    fit: FittedModel, options: dict[str, Any], y: Any, scored: np.ndarray | None = None
) -> dict[str, Any]:
    """The options for `log_partition`, with the fitted rows and the complete `scored` rows added to `init`."""
    no_rows = np.zeros((0, len(fit.model.sizes)), np.int16)
    given = no_rows if options.get("init") is None else imputed(fit.encode(options["init"]))
    parts = [(given, np.ones(len(given)), matching_rows_of_y(len(given), y))]
    if scored is not None:
        complete = np.flatnonzero((scored >= 0).all(axis=1))
        parts.append((scored[complete], np.ones(len(complete)), complete))
    if fit.recipe is not None:
        problem = fit.recipe.problem
        table = problem.table
        weights = table.imputed_sample()[2] if problem.is_streamed else table.counts * table.weights
        parts.append((table.examples, weights, np.full(len(weights), -1)))  # They were observed under other rows of y.
    x, weights, y_rows = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return options | {
        "init": KnownRows(x, weights, y_rows, None if fit.frequencies is None else fit.frequencies.counts)
    }


def warn_of_missed_means(fit: FittedModel, x: np.ndarray | None) -> None:
    """Warn if the model's draws do not have the means of the table that it was fitted to.

    `x` holds draws with no site clamped, if the user asked for any. If they are too few, others are drawn.
    """
    is_enough = x is not None and len(x) >= DRAWS
    if fit.frequencies is None or fit.model.conditional:
        return
    if not is_enough and sum(fit.model.sizes) > MOST_STATES:
        return
    draws = x if is_enough else fit._draws_for_means
    message = None if draws is None else missed_means(fit.frequencies, draws, fit.model, fit.coding, fit._settings)
    if message:
        warn(message)


def _scores(fit: FittedModel, data: Any, y: Any, kind: str, options: dict[str, Any]) -> np.ndarray:
    """The scores of `Fit.score`, [N]."""
    model = fit.model
    params = fit.params
    theta = finite(fit.theta)
    if kind not in _KINDS_OF_SCORE:
        raise unknown("kind of score", kind, _KINDS_OF_SCORE)
    if kind == "criterion" and fit.estimator is None:
        raise InputError(
            "This fit has no criterion to score by, so score by pseudolikelihood or likelihood. If it used your own "
            "estimator, pass that to load."
        )
    log_partitions: list[Approximation] = []

    def of_complete_rows(x: np.ndarray, y: Any) -> Any:
        if np.isinf(fit.theta).any():
            refuse_forbidden_rows(frozen_model(model, None if y is None else y[0]), fit.theta, x, y)
        if kind == "likelihood":
            return map_rows(partial(minus_energy, model, jnp.asarray(theta)), Row(x, y))
        if kind == "criterion":
            return -loss(model, fit.estimator or "", params, x, y)
        return -len(model.sizes) * loss(model, "pl", params, x, y)

    def of_incomplete_rows(x: np.ndarray, y: Any) -> np.ndarray:
        if kind == "likelihood":
            return observed_log_sums(model, params, x, y)
        assert fit.estimator is not None
        return observed_criteria(model, fit.estimator, theta, x, y)

    def scores(x: np.ndarray, y: Any) -> np.ndarray:
        model.definition.check_scorable(fit.theta, fit.coding, x)
        is_complete = (x >= 0).all(axis=1)
        values = np.zeros(len(x))
        for rows, function in [(is_complete, of_complete_rows), (~is_complete, of_incomplete_rows)]:
            if rows.any():
                values[rows] = function(x[rows], None if y is None else y[rows])
        if kind != "likelihood":
            return values
        # The rows' energies include the stand-ins for any infinite parameters, so log Z must too.
        log_z = log_partition(model, model.unflatten(theta), y=y, **_with_known_rows(fit, options, y, x))
        log_partitions.append(log_z)
        # An impossible row is so whatever log Z is.
        is_possible = values > -np.inf
        ends = (log_z.value, log_z.upper, log_z.lower)
        return np.column_stack([values - np.where(is_possible, end, 0) for end in ends])

    # A fit that ignored or skipped its missing cells has another criterion for such rows than summing them out.
    sums_out = kind == "likelihood" or (kind == "criterion" and fit._settings.get("missing") not in ("ignore", "skip"))
    with stage(f"scoring by {kind}"):
        per_row = fit._per_row(scores, data, y, takes_incomplete=sums_out)
    if kind != "likelihood":
        return per_row
    (log_z,) = log_partitions
    values, lower, upper = per_row.T.copy()
    return LikelihoodScores.of(values, lower, upper, float(np.max(log_z.error)), log_z.note)
