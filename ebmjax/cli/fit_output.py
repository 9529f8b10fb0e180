"""What `ebmjax fit` prints and writes, for a single fit or for a comparison of groups."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .analyses import Request, View, parameter_rows, run_analyses
from .output import Printout, frame_rows


@dataclass(frozen=True)
class Files:
    """The paths that the flags of these names give."""

    out: str | None = None
    csv: str | None = None
    edges: str | None = None
    plot: str | None = None
    report: str | None = None

    def export(self, result: Any, printed_table: Callable[[], Any], se: bool, view: View) -> None:
        """Write the printed table and the edges."""
        if self.csv is None and self.edges is None:
            return
        from ..analysis import edges, export, to_networkx

        standardised = bool(view.standardised)
        if self.csv is not None:
            export(printed_table(), self.csv)
        if self.edges is None:
            return
        if self.edges.lower().endswith(".csv"):
            export(edges(result, se=se, standardised=standardised), self.edges)
        else:
            export(to_networkx(result, standardised=standardised), self.edges)

    def draw(self, result: Any, model: Any, analyses: Sequence[Any], view: View) -> None:
        """Write the figure, and the report with the results of the further `analyses`."""
        if self.plot is None and self.report is None:
            return
        from .. import plot

        if self.plot is not None and hasattr(model, "pairs"):
            plot.network(result, self.plot, **view.keywords(result))
        elif self.plot is not None:
            plot.intervals(result, self.plot)
        if self.report is not None:
            plot.report(result, self.report, *analyses, **view.keywords(result))


def _description(fit: Any, model_name: str) -> dict[str, Any]:
    return {
        "model": getattr(fit.model, "kind", model_name),
        "estimator": fit.settings["estimator"],
        "coding": dict(fit.coding),
        "device": fit.device,
    }


def show_fit(fit: Any, arguments: Mapping[str, Any], se: bool, notes: list[str], files: Files, view: View) -> None:
    """Print a fit and these further notes, run the analyses that the arguments ask for, and write the files."""

    shown = fit.to_spins() if arguments["spins"] else fit
    record = {
        "status": fit.status,
        **_description(fit, arguments["model"]),
        "n": fit.n,
        "spins": arguments["spins"],
        "objective": fit.objective,
        "notes": None,  # The notes are filled in last, but keep this place in the object.
        "parameters": parameter_rows(shown, se) if arguments["as_json"] else None,
    }
    summary = shown.summary(se=se, notes=False, full=view.full)
    printout = Printout([summary], record, [*fit.notes, *notes], notes_first=bool(fit.layout(se=False).sections))
    with printout.printed_at_end(arguments["as_json"]):
        if files.out is not None:  # The fit is saved before any long resampling.
            fit.save(files.out, covariance=se)
        run_analyses(arguments, Request(fit, shown, fit.settings["seed"], view), printout)
        files.export(fit, lambda: shown.to_frame(se=se), se, view)
        files.draw(fit, fit.model, printout.results, view)


def show_groups(comparison: Any, arguments: Mapping[str, Any], files: Files, view: View) -> None:
    """Print a comparison of groups, and write the files."""
    from ..analysis.groups.result import has_long_summary

    first_fit = next(iter(comparison.fits.values()))
    se = arguments["se"] is not False and all(fit.errors.ready for fit in comparison.fits.values())
    record = _groups_record(comparison, _description(first_fit, arguments["model"]), se) if arguments["as_json"] else {}
    summary = comparison.summary(notes=False, full=view.full)
    printout = Printout([summary], record, list(comparison.notes), notes_first=has_long_summary(comparison))
    with printout.printed_at_end(arguments["as_json"]):
        files.export(comparison, comparison.to_frame, se, view)
        files.draw(comparison, first_fit.model, [], view)


def _groups_record(comparison: Any, description: dict[str, Any], se: bool) -> dict[str, Any]:
    return {
        "status": comparison.status,
        **description,
        "n": sum(fit.n for fit in comparison.fits.values()),
        "notes": comparison.notes,
        "by": comparison.by,
        "test": comparison.test,
        "overall": {
            name: {"statistic": test.statistic, "df": test.df or None, "p": test.p}
            for name, test in comparison.overall.items()
        },
        "groups": [
            {"label": label, "status": fit.status, "n": fit.n, "parameters": parameter_rows(fit, se)}
            for label, fit in comparison.fits.items()
        ],
        "terms": frame_rows(comparison.to_frame()),
    }
