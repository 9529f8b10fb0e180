"""`efficiency`: fit one table by several estimators, and say which to use."""

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..api import fit
from ..api.resolve_model import model_and_table
from ..data.spec import TableSpec
from ..errors import InputError, collected_warnings, listing, plural, printable
from ..estimators import Estimator
from ..estimators.consistency import inconsistency_notes, is_consistent
from ..estimators.estimator import NAMED, as_estimator, is_likelihood
from ..fitting import Fit
from ..io import read_table
from ..models import Model
from ..notes import Topic, about
from ..results.estimates import Result, aligned, has_errors, with_notes
from ..runtime.host import on_host
from ..runtime.progress import Progress
from .common import criteria
from .comparison import Comparison, comparison
from .covariance import limit
from .population import DRAWS, SWEEPS, population

if TYPE_CHECKING:
    import pandas as pd

_TIMED_AGAIN = 20.0  # seconds; a fit this quick is repeated, since compiling would be most of its time
_CLOSE = 0.98
_FAILURES = {
    "unbounded": "its criterion has no finite maximum on this table",
    "singular": "this table does not determine all the parameters",
    "max_steps": "it did not converge within the allowed steps",
    "stalled": "its solver stalled",
}


class Trial(NamedTuple):
    """One estimator on the table. `status` is its fit's, or `refused`. `comparison`, if any, is against `ml`."""

    fit: Fit | None
    status: str
    seconds: float
    comparison: Comparison | None
    verdict: str


class Efficiency(Result):
    """Several estimators on one table.

    Attributes:
        trials: by label, each estimator's `fit`, `status`, `seconds`, `comparison` against `ml` and `verdict` in words.
        reference: the label of the fit that stands for the truth, or None if no fit converged.
        recommended: the label of the estimator to use, or None.
        advice: why, in a sentence or two.
        notes: on the table, and on what the comparison assumes.
    """

    names: tuple[str, ...]
    trials: Mapping[str, Trial]
    reference: str | None
    recommended: str | None
    advice: str
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<Efficiency: {printable(self.advice)}>"

    def to_frame(self) -> "pd.DataFrame":
        """A row per estimator."""
        import pandas as pd

        return pd.DataFrame(efficiency_rows(self)).set_index("estimator")

    def summary(self, *, notes: bool = True) -> str:
        """The estimates side by side, then each estimator's time and efficiency, and the advice."""
        lines = []
        if fits := trusted_fits(self):
            columns = [["parameter", *map(printable, self.names)]]
            for label, result in fits.items():
                errors = result.se if has_errors(result) else [None] * len(self.names)
                cells = (
                    f"{t:z.3f}" + ("" if e is None else f" ({e:.3f})")
                    for t, e in zip(result.theta, errors, strict=True)
                )
                columns.append([printable(label), *cells])
            lines += ["Estimates (standard errors)", "", *aligned(columns), ""]
        rows = [["estimator", "fit", "seconds", "efficiency", "at worst"]]
        for row in efficiency_rows(self):
            error = f" ± {row['efficiency_error']:.1%}" if row["efficiency_error"] > 0 else ""
            figures = [
                (row["seconds"], ".2f", ""),
                (row["efficiency"], ".1%", error),
                (row["least_efficiency"], ".1%", ""),
            ]
            cells = ("-" if math.isnan(value) else format(value, form) + more for value, form, more in figures)
            rows.append([printable(row["estimator"]), row["status"], *cells])
        lines += [*aligned(list(zip(*rows, strict=True))), ""]
        lines += [
            *(printable(f"{label}: {trial.verdict}") for label, trial in self.trials.items()),
            "",
            printable(self.advice),
        ]
        return with_notes(lines, self.notes if notes else ())


@on_host(pure="population_covariance")
def efficiency(
    model: Model | str,
    data: Any,
    estimators: Any = ("ml", "pl", "rm", "mpf", "gsm"),
    *,
    draws: int = DRAWS,
    sweeps: int = SWEEPS,
    **options: Any,
) -> Efficiency:
    """Fit a table by each estimator, and compare their efficiencies with `ml`'s, taking the fitted model as the truth.

    That model is `ml`'s fit, or else `pl`'s, or else the first that converged. Where the states are too many to list,
    `draws` and `sweeps` are as for `asymptotics`, and `ml` is still the yardstick. The options are those of `fit`.

    >>> import ebmjax as ebm
    >>> result = ebm.efficiency("ising", ebm.rochdale(), ["ml", "pl"], counts="count")
    >>> result.recommended, round(result.trials["pl"].comparison.overall_efficiency, 2)
    ('ml', 0.99)
    """
    chosen, data = criteria(estimators), read_table(data)
    built, table = model_and_table(model, options.get("model_options"), data, TableSpec.from_keywords(options))
    trials: dict[str, Trial] = {}
    with collected_warnings(), Progress(options.get("progress")) as display:
        for label, estimator in chosen.items():
            display.update(f"fitting by {label}")
            trials[label] = _trial(model, data, estimator, options)
        if not any(trial.fit for trial in trials.values()):
            raise InputError(next(reversed(trials.values())).verdict.removeprefix(_REFUSED))
        sound = [label for label, trial in trials.items() if trial.status == "converged"]
        preferred = [label for name in ("ml", "pl") for label in sound if chosen[label] is NAMED[name]]
        unbiased = [label for label in sound if not inconsistency_notes(chosen[label], built.sizes)]
        reference, notes = next(iter(preferred + unbiased), None), list(table.notes)
        if reference is not None:
            truth = trials[reference].fit
            assert truth is not None
            sampling = {"draws": draws, "sweeps": sweeps, "seed": options.get("seed", 0)}
            y = None if table.y is None else _rows_of_y(table)
            try:
                trials = _compared(truth, y, chosen, trials, sampling, notes, display)
                notes.append(_MEANING.format(reference, plural(truth.n, "row")) + _AGREEMENT[truth.l2.any().item()])
            except InputError as error:
                notes.append(f"Efficiencies were not computed. {error}")
            notes += about(truth.notes, Topic.RIDGE)[:1]
            if table.has_gaps or not table.dependence.independent:
                notes.append("The efficiencies are for complete, independent rows, which this table's are not.")
    unranked = [label for label in sound if is_consistent(chosen[label], built.sizes) and not trials[label].comparison]
    recommended, advice = _advice(trials, reference, unranked)
    return Efficiency(
        names=built.names,
        trials=trials,
        reference=reference,
        recommended=recommended,
        advice=advice,
        notes=tuple(notes),
    )


def _rows_of_y(table: Any) -> np.ndarray:
    """Equally likely rows that stand for the table's y: its own, or a systematic sample if they are weighted."""
    weight = table.counts * table.weights
    if np.ptp(weight) == 0:
        return table.y
    marks = (np.arange(count := 16 * len(weight)) + 0.5) / count
    return table.y[np.searchsorted(np.cumsum(weight) / weight.sum(), marks)]


def _trial(model: Model | str, data: Any, estimator: Estimator | str, options: dict[str, Any]) -> Trial:
    try:
        for _ in range(2):
            start = time.perf_counter()
            result = fit(model, data, as_estimator(estimator), **options)
            if (seconds := time.perf_counter() - start) > _TIMED_AGAIN:
                break
    except InputError as error:
        return Trial(None, "refused", math.nan, None, f"{_REFUSED}{error}")
    verdict = "It converged." if result.converged else f"It fails here: {_FAILURES[result.status]}."
    return Trial(result, result.status, seconds, None, verdict)


def _compared(
    truth: Fit,
    y: Any,
    chosen: dict[str, Estimator],
    trials: dict[str, Trial],
    sampling: dict[str, Any],
    notes: list[str],
    display: Progress,
) -> dict[str, Trial]:
    """The trials with their comparisons, which a failed fit gets too: it is what a larger table would give."""
    with population(truth.model, truth.params, y=y, method="auto", **sampling) as rows:
        if rows.unmixed:
            raise InputError(" ".join(rows.notes))
        best, done = limit(rows, NAMED["ml"], "ml", truth.fixed), {}
        if best.status != "ok":
            raise InputError(best.notes[-1])
        for label, estimator in chosen.items():
            display.update(f"the covariance of {label}")
            trial = trials[label]
            try:
                own = best if is_likelihood(estimator) else limit(rows, estimator, label, truth.fixed)
                found, words = (comparison(own, best), None) if own.status == "ok" else (None, own.notes[-1])
            except InputError as error:
                found, words = None, str(error)
            if trial.status == "converged":
                trial = trial._replace(verdict=words or _in_words(found, own is best, truth.n))  # type: ignore[arg-type]
            done[label] = trial._replace(comparison=found)
    if not best.exact:
        notes.append(
            f"There are too many states to list, so efficiencies come from {len(rows.rows.weight):,} Gibbs draws."
        )
    return done


def _in_words(found: Comparison, is_best: bool, n: float) -> str:
    if is_best:
        return "It is the most precise that any estimator can be, and the yardstick for the others."
    needed, worst = 1 / found.overall_efficiency, int(np.nanargmin(found.efficiency))
    wider = 1 / math.sqrt(found.efficiency[worst])
    if found.ratios[-1] < 1.001:
        return "It is as precise as ml."
    growth = f"{wider - 1:.1%} wider" if wider < 2 else f"{wider:,.1f} times as wide"
    return (
        f"It needs about {needed * n:,.0f} rows to do what ml does with your {n:,.0f}. The parameter that loses most "
        f"is {found.first.names[worst]}, whose interval is {growth}."
    )


def _advice(trials: dict[str, Trial], reference: str | None, unranked: list[str]) -> tuple[str | None, str]:
    """The estimator to use and why. The `unranked` are consistent and converged, but have no efficiency."""
    if reference is None:
        separated = any(trial.status in ("unbounded", "singular") for trial in trials.values())
        return (
            None,
            "No consistent estimator converged on this table." + " Add a penalty (--l2 1, or l2=1)." * separated,
        )
    rated = {k: t.comparison.overall_efficiency for k, t in trials.items() if t.comparison and t.status == "converged"}
    if not rated:
        return None, f"The estimators could not be ranked: see the notes. The fit by {reference} converged."
    best = max(rated, key=lambda label: round(rated[label], 6))
    advice = f"Use {best}: it is the most precise of those that work on this table."
    if unranked and round(rated[best], 6) < 1:
        return None, f"There is no best: Σ could not be computed for {listing(unranked)}. Of the others, use {best}."
    close = [label for label in rated if rated[label] >= _CLOSE * rated[best]]
    quick = min(close, key=lambda label: trials[label].seconds)
    if trials[best].seconds > max(1, 2 * trials[quick].seconds):
        speed = trials[best].seconds / trials[quick].seconds
        advice += f" If time matters, {quick} is {speed:,.0f} times as fast, and within 2%."
    return best, advice


_REFUSED = "It cannot be used here. "
_MEANING = (
    "An efficiency of 80% means that ml gets the same precision from 80% of the rows. At worst is for the least "
    "favorable combination of parameters. These figures take the fit by {} as the truth, and hold for large tables; "
    "yours has {}. "
)
_AGREEMENT = (
    "If the estimates differ by more than their errors, doubt the model.",
    "They are for the estimators without a penalty. The same l2 shrinks each criterion by a different amount, so the "
    "estimates need not agree.",
)


def efficiency_rows(result: Efficiency) -> list[dict[str, Any]]:
    """The figures of each estimator."""
    rows = []
    for label, trial in result.trials.items():
        row = {"estimator": label, "status": trial.status, "seconds": trial.seconds}
        row |= dict.fromkeys(["efficiency", "efficiency_error", "least_efficiency"], math.nan)
        row |= {"least_efficient": None, "verdict": trial.verdict}
        if (found := trial.comparison) is not None:
            least, size = int(np.nanargmin(found.efficiency)), len(found.ratios)
            row["efficiency"] = found.overall_efficiency
            row["efficiency_error"] = found.overall_efficiency * found.log_det_difference_error / size
            row["least_efficiency"], row["least_efficient"] = 1 / float(found.ratios[-1]), result.names[least]
        rows.append(row)
    return rows


def trusted_fits(result: Efficiency) -> dict[str, Fit]:
    """The fits that can be trusted."""
    return {label: trial.fit for label, trial in result.trials.items() if trial.fit and trial.fit.converged}
