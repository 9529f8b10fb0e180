"""The further analyses of a fit that flags such as `--wald` and `--bootstrap` ask for.

Each is a function of a `Request`, and gives a `Section` of the output. `_ANALYSES` lists them by flag.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import InputError
from .output import Printout, frame_rows, table_text
from .parsing import split


@dataclass(frozen=True)
class View:
    """How a network is shown: the values of `--groups`, `--standardised` and `--full`."""

    groups: Any = None
    standardised: bool | None = None
    full: bool = False

    def keywords(self, result: Any) -> dict[str, Any]:
        """The keywords of `centrality` and of the figures. The groups lose any columns that the result left out."""
        groups = self.groups
        if isinstance(groups, dict):
            groups = {
                group: [column for column in columns if column in result.coding] for group, columns in groups.items()
            }
        return {"groups": groups, "standardised": self.standardised}


class Request(NamedTuple):
    """What an analysis is run on. `shown` is the fit in the convention that is printed, which may be that of spins."""

    fit: Any
    shown: Any
    seed: int
    view: View


class Section(NamedTuple):
    """An analysis as text and as JSON. `result` is set if the analysis has notes or belongs in a report."""

    text: str
    record: Any
    result: Any = None


def parameter_rows(estimates: Any, se: bool) -> list[dict[str, Any]]:
    """Each parameter's name, estimate and standard error, for JSON. Without `se`, no error is computed."""

    errors = estimates.se if se else [math.nan] * len(estimates.theta)
    parameters = zip(estimates.names, estimates.theta, errors, strict=True)
    rows = [{"name": name, "estimate": estimate, "se": error} for name, estimate, error in parameters]
    if se and estimates.errors.is_debiased:
        return [row | {"debiased": value} for row, value in zip(rows, estimates.debiased, strict=True)]
    return rows


def _wald(request: Request, hypotheses: list[str]) -> Section:
    from ..analysis import wald

    fit = request.shown
    tests = {hypothesis: wald(fit, split([hypothesis], fit.names)) for hypothesis in hypotheses}
    rows = [
        {"hypothesis": hypothesis, "statistic": test.statistic, "df": test.df, "p": test.p}
        for hypothesis, test in tests.items()
    ]
    notes = dict.fromkeys(note for test in tests.values() for note in test.notes if note not in fit.notes)
    return Section("\n".join([table_text("Wald tests that these are all zero", rows), *notes]), rows)


def _errors(request: Request, names: list[str]) -> Section:
    from ..analysis import contrasts

    chosen = contrasts(request.shown, split(names, request.shown.names))
    return Section(chosen.summary(notes=False), parameter_rows(chosen, se=True))


def _corrected(request: Request, _: bool) -> Section:
    from ..analysis import edges

    frame = edges(request.fit, se=True, standardised=bool(request.view.standardised))
    rows = frame_rows(frame.drop(columns=["source", "target"]))
    return Section(table_text("Edges, with p-values corrected by Holm's method and for false discoveries", rows), rows)


def _criteria(request: Request, _: bool) -> Section:
    from ..analysis import information_criteria

    row = information_criteria(request.fit)._asdict()
    return Section(table_text("Composite-likelihood information criteria", [{"": "", **row}]), row)


def _centrality(request: Request, _: bool) -> Section:
    from ..analysis import centrality

    rows = frame_rows(centrality(request.fit, **request.view.keywords(request.fit)))
    title = "Centrality from standardised edges" if request.view.standardised else "Centrality"
    return Section(table_text(title, rows), rows)


def _predictability(request: Request, _: bool) -> Section:
    from ..analysis import predictability

    rows = frame_rows(predictability(request.fit))
    return Section(table_text("Predictability from the other variables", rows), rows)


def _check(request: Request, _: bool) -> Section:
    from ..analysis import ClassCheck, check_fit

    check = check_fit(request.fit, seed=request.seed)
    record = {"draws": check.draws, "passed": check.passed, "frequencies": frame_rows(check.to_frame())}
    if isinstance(check, ClassCheck):
        record |= {"g2": check.g2, "df": check.df, "p": check.p, "residuals": check.residuals.tolist()}
    return Section(check.summary(notes=False), record, check)


def _bootstrap(request: Request, resamples: int) -> Section:
    from ..analysis import bootstrap

    result = bootstrap(request.fit, resamples=resamples, seed=request.seed)
    record = {"resamples": resamples, "failed": result.failed, "parameters": frame_rows(result.to_frame())}
    return Section(result.summary(notes=False, full=request.view.full), record, result)


def _stability(request: Request, _: bool) -> Section:
    from ..analysis import stability

    statistic = "strength" if hasattr(request.fit.model, "pairs") else None
    result = stability(request.fit, statistic, standardised=request.view.standardised, seed=request.seed)
    record = {"coefficient": result.coefficient, "fractions": frame_rows(result.to_frame())}
    return Section(result.summary(notes=False), record, result)


# By flag, in the order in which they are printed. Each function also takes its flag's value.
_ANALYSES: dict[str, Callable[[Request, Any], Section]] = {
    "wald": _wald,
    "errors": _errors,
    "corrected": _corrected,
    "criteria": _criteria,
    "centrality": _centrality,
    "predictability": _predictability,
    "check": _check,
    "bootstrap": _bootstrap,
    "stability": _stability,
}


def run_analyses(arguments: Mapping[str, Any], request: Request, printout: Printout) -> None:
    """Run the analyses that a command's arguments ask for, and add them to the printout.

    If the fit did not converge, an analysis that refuses it becomes a note, and the others still run.
    """
    for flag, analyse in _ANALYSES.items():
        if not arguments.get(flag):
            continue
        try:
            section = analyse(request, arguments[flag])
        except InputError as error:
            if request.fit.converged:
                raise
            printout.notes.append(f"--{flag} was skipped. {error}")
            continue
        printout.texts.append(section.text)
        printout.record[flag] = section.record
        if section.result is not None:
            printout.results.append(section.result)
            printout.add_notes(getattr(section.result, "notes", ()))
