"""What `ebmjax fit` does after the fit: its further questions, its files and its output."""

import math
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from . import options
from .output import plain, print_json, print_notes


@dataclass(frozen=True)
class Files:
    out: str | None
    csv: str | None
    edges: str | None
    plot: str | None
    report: str | None

    def write(self, result: Any, table: Any, se: bool, more: list[Any]) -> None:
        if self.out is not None:
            result.save(self.out, covariance=se)
        if self.csv is not None or self.edges is not None:
            from ..analysis import edges, export

            if self.csv is not None:
                export(table(), self.csv)
            if self.edges is not None:
                export(edges(result, se=se) if self.edges.lower().endswith(".csv") else result, self.edges)
        if self.plot is not None or self.report is not None:
            from .. import plot

            if self.plot is not None:
                model = getattr(result, "model", None) or next(iter(result.fits.values())).model
                (plot.network if hasattr(model, "pairs") else plot.intervals)(result, self.plot)
            if self.report is not None:
                plot.report(result, self.report, *more)


@dataclass(frozen=True)
class Questions:
    wald: list[str] | None
    errors: list[str] | None
    corrected: bool
    criteria: bool
    centrality: bool
    check: bool
    bootstrap: int | None
    stability: bool

    def asked(self) -> list[str]:
        return [name for name, value in vars(self).items() if value]

    def answer(self, name: str, fit: Any, seed: int) -> tuple[Any, str, Any]:
        """The result, its text, and its JSON."""
        from .. import analysis

        if name == "wald":
            tests = {text: analysis.wald(fit, options.split([text], fit.names)) for text in self.wald or ()}
            rows = [{"hypothesis": text, "statistic": t.statistic, "df": t.df, "p": t.p} for text, t in tests.items()]
            notes = dict.fromkeys(note for test in tests.values() for note in test.notes if note not in fit.notes)
            return None, "\n".join([_text("Wald tests that these are all zero", rows), *notes]), rows
        if name == "errors":
            chosen = analysis.contrasts(fit, options.split(self.errors, fit.names))
            return None, chosen.summary(notes=False), _parameters(chosen, True)
        if name == "criteria":
            row = analysis.information_criteria(fit)._asdict()
            return None, _text("Composite-likelihood information criteria", [{"": "", **row}]), row
        if name == "corrected":
            rows = _records(analysis.edges(fit, se=True).drop(columns=["source", "target"]))
            return None, _text("Edges, with p-values corrected by Holm's method and for false discoveries", rows), rows
        if name == "centrality":
            rows = _records(analysis.centrality(fit))
            return None, _text("Centrality", rows), rows
        if name == "check":
            check = analysis.check_fit(fit, seed=seed)
            return check, check.summary(notes=False), {"draws": check.draws, "frequencies": _records(check.to_frame())}
        if name == "stability":
            found = analysis.stability(fit, "strength" if hasattr(fit.model, "pairs") else None, seed=seed)
            return (
                found,
                found.summary(notes=False),
                {"coefficient": found.coefficient, "fractions": _records(found.to_frame())},
            )
        draws = analysis.bootstrap(fit, resamples=self.bootstrap or 0, seed=seed)
        return (
            draws,
            draws.summary(notes=False),
            {"resamples": self.bootstrap, "failed": draws.failed, "parameters": _records(draws.to_frame())},
        )


def _records(frame: Any) -> list[dict[str, Any]]:
    return frame.reset_index().to_dict("records")


def _text(title: str, rows: list[dict[str, Any]]) -> str:
    from ..errors import printable
    from ..fitting.estimates import aligned, cell

    def shown(name: str, value: Any) -> str:
        return cell(name, value) if isinstance(value, float) else printable(value)

    return (
        "\n".join([title, "", *aligned([[name, *(shown(name, row[name]) for row in rows)] for name in rows[0]])])
        if rows
        else title
    )


def _parameters(shown: Any, se: bool) -> list[dict[str, Any]]:
    rows = zip(shown.names, shown.theta, shown.se if se else [math.nan] * len(shown.theta), strict=True)
    return [{"name": name, "estimate": estimate, "se": error} for name, estimate, error in rows]


def _description(fit: Any, model: str) -> dict[str, Any]:
    return {
        "model": getattr(fit.model, "kind", model),
        "estimator": fit.settings["estimator"],
        "coding": dict(fit.coding),
        "device": fit.device,
    }


def show_fit(
    fit: Any, model: str, se: bool, spins: bool, notes: list[str], questions: Questions, files: Files, as_json: bool
) -> None:
    shown, more, notes = fit.to_spins() if spins else fit, [], [*fit.notes, *notes]
    texts = [shown.summary(se=se, notes=False)]
    record = {"status": fit.status, **_description(fit, model), "n": fit.n, "spins": spins, "objective": fit.objective}
    record |= {"notes": notes, "parameters": _parameters(shown, se) if as_json else None}
    try:
        Files(files.out, None, None, None, None).write(fit, None, se, [])  # before any long resampling
        for name in questions.asked():
            try:
                result, text, record[name] = questions.answer(
                    name, shown if name in ("wald", "errors") else fit, fit.settings["seed"]
                )
            except InputError as error:
                if fit.converged:
                    raise
                notes.append(f"--{name} was skipped. {error}")
                continue
            texts.append(text)
            more += [] if result is None else [result]
            notes += [note for note in getattr(result, "notes", ()) if note not in notes]
        Files(**vars(files) | {"out": None}).write(fit, lambda: shown.to_frame(se=se), se, more)
    finally:  # a full disk must not cost the printed result too
        print_json(plain(record)) if as_json else print(*texts, sep="\n\n", flush=True)
        print_notes(notes)


def show_groups(result: Any, model: str, se: bool, files: Files, as_json: bool) -> None:
    se = se and all(fit._uncertainty.ready for fit in result.fits.values())
    try:
        files.write(result, result.to_frame, se, [])
    finally:
        print_json(plain(_groups_record(result, model, se))) if as_json else print(result.summary(notes=False))
        print_notes(result.notes)


def _groups_record(result: Any, model: str, se: bool) -> dict[str, Any]:
    return {
        "status": result.status,
        **_description(next(iter(result.fits.values())), model),
        "n": sum(fit.n for fit in result.fits.values()),
        "notes": result.notes,
        "by": result.by,
        "test": result.test,
        "overall": {
            name: {"statistic": t.statistic, "df": t.df or None, "p": t.p} for name, t in result.overall.items()
        },
        "groups": [
            {"label": label, "status": fit.status, "n": fit.n, "parameters": _parameters(fit, se)}
            for label, fit in result.fits.items()
        ],
        "terms": _records(result.to_frame()),
    }
