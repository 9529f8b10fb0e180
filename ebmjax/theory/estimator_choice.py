"""`efficiency`: fit one table by several estimators, and say which to use."""

import math
import time
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..api import fit
from ..api.resolve_model import model_and_table
from ..data.spec import TableSpec
from ..errors import InputError, collected_warnings, listing, plural
from ..estimators import Estimator
from ..estimators.consistency import inconsistency_notes, is_consistent
from ..estimators.estimator import NAMED, is_likelihood
from ..fitting import Fit
from ..io import read_table
from ..keywords import Keyword
from ..models import Model
from ..notes import Topic, about
from ..runtime.host import on_host
from ..runtime.progress import Progress
from ..sampling.kernels import Kernel, check_kernel
from .arguments import labelled_estimators
from .comparison import Comparison, comparison
from .covariance.asymptotic import asymptotics_in
from .efficiency_result import Efficiency, Trial
from .populations.building import DRAWS, SWEEPS, population
from .populations.distributions import Drawn, Population

_REPEATED_SECONDS = 20.0  # a fit that is quicker than this is timed again, since compiling would be most of its time
_NEARLY_AS_EFFICIENT = 0.98  # a faster estimator is mentioned if it has this share of the best efficiency
_AS_PRECISE = 1.001  # an estimator is called as precise as ml if none of its variances is larger by this ratio
_DIGITS = 6  # efficiencies that agree to this many decimals are tied
_SAMPLED_PER_ROW = 16  # the rows of y in a systematic sample, for each row of a weighted table
_FAILURES = {
    "unbounded": "its criterion has no finite maximum on this table",
    "singular": "this table does not determine all the parameters",
    "max_steps": "it did not converge within the allowed steps",
    "stalled": "its solver stalled",
}


@on_host(pure="population_covariance")
def efficiency(
    model: Model | str,
    data: Any,
    estimators: Any = ("ml", "pl", "rm", "mpf", "gsm"),
    *,
    draws: int = DRAWS,
    sweeps: int = SWEEPS,
    kernel: Kernel | None = None,
    **options: Any,
) -> Efficiency:
    """Fit a table by each estimator, and compare their efficiencies with `ml`'s, taking the fitted model as the truth.

    That model is `ml`'s fit, or else `pl`'s, or else the first that converged. Where the states are too many to list,
    `draws`, `sweeps` and `kernel` are as for `asymptotics`, and `ml` is still the yardstick. The options are `fit`'s.

    >>> import ebmjax as ebm
    >>> result = ebm.efficiency("ising", ebm.rochdale(), ["ml", "pl"], counts="count")
    >>> result.recommended, round(result.trials["pl"].comparison.overall_efficiency, 2)
    ('ml', 0.99)
    """
    chosen = labelled_estimators(estimators)
    check_kernel(kernel)
    data = read_table(data)
    if options.get("missing", "auto") == "auto":  # Every estimator must be given the same rows.
        options["missing"] = "drop"
    built, table = model_and_table(model, options.get("model_options"), data, TableSpec.from_keywords(options))
    notes = list(table.notes)
    with collected_warnings(), Progress(options.get("progress")) as display:
        trials = _fitted_trials(model, data, chosen, options, display)
        reference = _reference(trials, chosen, built.sizes)
        if reference is not None:
            truth = trials[reference].fit
            assert truth is not None
            sampling = {"draws": draws, "sweeps": sweeps, "seed": options.get("seed", 0), "kernel": kernel}
            y = None if table.y is None else _equally_likely_y(table)
            try:
                with population(truth.model, truth.params, y=y, method="auto", **sampling) as distribution:
                    trials = _compared_trials(distribution, truth, chosen, trials, display)
                notes += _notes_on_method(distribution, reference, truth)
            except InputError as error:
                notes.append(f"Efficiencies were not computed. {error}")
            notes += about(truth.notes, Topic.RIDGE)[:1]
            if table.x.min() < 0 or not table.dependence.independent:
                notes.append("The efficiencies are for complete, independent rows, which this table's are not.")
    consistent = [label for label, estimator in chosen.items() if is_consistent(estimator, built.sizes)]
    recommended, advice = recommendation(trials, reference, consistent)
    return Efficiency(
        names=built.names,
        trials=trials,
        reference=reference,
        recommended=recommended,
        advice=advice,
        notes=tuple(notes),
    )


def _fitted_trials(
    model: Model | str, data: Any, estimators: Mapping[str, Estimator], options: dict[str, Any], display: Progress
) -> dict[str, Trial]:
    """Fit the table by each estimator. If `fit` refuses them all, the last refusal is raised."""
    trials = {}
    refusals = []
    for label, estimator in estimators.items():
        display.update(f"fitting by {label}")
        try:
            trials[label] = _timed_fit(model, data, estimator, options)
        except InputError as error:
            refusals.append(error)
            trials[label] = Trial(None, "refused", math.nan, None, f"It cannot be used here. {error}")
    if len(refusals) == len(trials):
        raise refusals[-1]
    return trials


def _timed_fit(model: Model | str, data: Any, estimator: Estimator, options: dict[str, Any]) -> Trial:
    for _ in range(2):
        start = time.perf_counter()
        result = fit(model, data, estimator, **options)
        seconds = time.perf_counter() - start
        if seconds > _REPEATED_SECONDS:
            break
    conclusion = "It converged." if result.converged else f"It fails here: {_FAILURES[result.status]}."
    return Trial(result, result.status, seconds, None, conclusion)


def _reference(trials: Mapping[str, Trial], estimators: Mapping[str, Estimator], sizes: tuple[int, ...]) -> str | None:
    """The label of the converged fit that stands for the truth: `ml`, `pl`, or one not known to be inconsistent."""
    converged = [label for label, trial in trials.items() if trial.status == "converged"]
    candidates = []
    for name in ("ml", "pl"):
        candidates += [label for label in converged if estimators[label] is NAMED[name]]
    candidates += [label for label in converged if not inconsistency_notes(estimators[label], sizes)]
    return candidates[0] if candidates else None


def _equally_likely_y(table: Any) -> np.ndarray:
    """Equally likely rows that stand for the table's y: its own rows, or a systematic sample if they are weighted."""
    weight = table.counts * table.weights
    if np.ptp(weight) == 0:
        return table.y
    count = _SAMPLED_PER_ROW * len(weight)
    quantiles = (np.arange(count) + 0.5) / count
    return table.y[np.searchsorted(np.cumsum(weight) / weight.sum(), quantiles)]


def _compared_trials(
    distribution: Population,
    truth: Fit,
    estimators: Mapping[str, Estimator],
    trials: Mapping[str, Trial],
    display: Progress,
) -> dict[str, Trial]:
    """The trials with their comparisons against `ml`. A failed fit gets one too: it is what a larger table gives."""
    if distribution.unmixed:
        raise InputError(" ".join(distribution.notes))
    of_ml = asymptotics_in(distribution, NAMED["ml"], "ml", truth.fixed)
    if of_ml.status != "ok":
        raise InputError(of_ml.notes[-1])

    def compared(label: str, estimator: Estimator) -> tuple[Comparison | None, str]:
        if is_likelihood(estimator):
            conclusion = "It is the most precise that any estimator can be, and the yardstick for the others."
            return comparison(of_ml, of_ml), conclusion
        try:
            limit = asymptotics_in(distribution, estimator, label, truth.fixed)
        except InputError as error:
            return None, str(error)
        if limit.status != "ok":
            return None, limit.notes[-1]
        against_ml = comparison(limit, of_ml)
        return against_ml, _in_words(against_ml, truth.n)

    updated = {}
    for label, trial in trials.items():
        display.update(f"the covariance of {label}")
        against_ml, conclusion = compared(label, estimators[label])
        if trial.status != "converged":
            conclusion = trial.verdict
        updated[label] = trial._replace(comparison=against_ml, verdict=conclusion)
    return updated


def _in_words(against_ml: Comparison, rows: float) -> str:
    """What an estimator's efficiency means for a table with this many rows."""
    if against_ml.ratios[-1] < _AS_PRECISE:
        return "It is as precise as ml."
    worst = int(np.nanargmin(against_ml.efficiency))
    width_ratio = 1 / math.sqrt(against_ml.efficiency[worst])
    growth = f"{width_ratio - 1:.1%} wider" if width_ratio < 2 else f"{width_ratio:,.1f} times as wide"
    return (
        f"It needs about {rows / against_ml.overall_efficiency:,.0f} rows to do what ml does with your {rows:,.0f}. "
        f"The parameter that loses most is {against_ml.first.names[worst]}, whose interval is {growth}."
    )


def _notes_on_method(distribution: Population, reference: str, truth: Fit) -> list[str]:
    """The notes that say how the efficiencies were found, and how to read them."""
    meaning = (
        "An efficiency of 80% means that ml gets the same precision from 80% of the rows. At worst is for the least "
        f"favorable combination of parameters. These figures take the fit by {reference} as the truth, and hold for "
        f"large tables; yours has {plural(truth.n, 'row')}. "
    )
    if truth.l2.any():
        meaning += (
            "They are for the estimators without a penalty. The same l2 shrinks each criterion by a different amount, "
            "so the estimates need not agree."
        )
    else:
        meaning += "If the estimates differ by more than their errors, doubt the model."
    if not isinstance(distribution, Drawn):
        return [meaning]
    draws = len(distribution.rows.weight)
    return [f"There are too many states to list, so efficiencies come from {draws:,} {distribution.origin}.", meaning]


def recommendation(
    trials: Mapping[str, Trial], reference: str | None, consistent: Collection[str]
) -> tuple[str | None, str]:
    """The label of the estimator to use, or None, and the advice in words.

    `consistent` holds the labels of the estimators that are known to be consistent. If one of those converged but has
    no comparison, it might be the best, so another is recommended only if it is as efficient as `ml`.
    """
    if reference is None:
        advice = "No consistent estimator converged on this table."
        if any(trial.status in ("unbounded", "singular") for trial in trials.values()):
            advice += f" Add a penalty with {Keyword('l2', 1)}."
        return None, advice
    converged = {label: trial for label, trial in trials.items() if trial.status == "converged"}
    efficiencies = {
        label: trial.comparison.overall_efficiency for label, trial in converged.items() if trial.comparison
    }
    if not efficiencies:
        return None, f"The estimators could not be ranked: see the notes. The fit by {reference} converged."
    best = max(efficiencies, key=lambda label: round(efficiencies[label], _DIGITS))
    unranked = [label for label in converged if label in consistent and label not in efficiencies]
    if unranked and round(efficiencies[best], _DIGITS) < 1:
        return None, f"There is no best: Σ could not be computed for {listing(unranked)}. Of the others, use {best}."
    advice = f"Use {best}: it is the most precise of those that work on this table."
    close = [label for label, value in efficiencies.items() if value >= _NEARLY_AS_EFFICIENT * efficiencies[best]]
    fastest = min(close, key=lambda label: trials[label].seconds)
    if trials[best].seconds > max(1, 2 * trials[fastest].seconds):
        speed = trials[best].seconds / trials[fastest].seconds
        advice += f" If time matters, {fastest} is {speed:,.0f} times as fast, and within 2%."
    return best, advice
