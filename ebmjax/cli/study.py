"""What `ebmjax fit` does after the fit: its further questions, its files and its output."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..errors import InputError, collected_warnings, printable
from . import options
from .output import plain, print_json, print_notes


@dataclass(frozen=True)
class View:
    """How a network is shown."""

    groups: Any = None
    standardised: bool | None = None
    full: bool = False

    def of(self, result: Any) -> dict[str, Any]:
        """The keywords of `centrality` and the figures, without any columns that the fit left out."""
        groups = self.groups
        if isinstance(groups, dict):
            groups = {name: [own for own in members if own in result.coding] for name, members in groups.items()}
        return {"groups": groups, "standardised": self.standardised}


@dataclass(frozen=True)
class Files:
    out: str | None
    csv: str | None
    edges: str | None
    plot: str | None
    report: str | None

    def write(self, result: Any, table: Any, se: bool, more: list[Any], view: View) -> None:
        if self.out is not None:
            result.save(self.out, covariance=se)
        if self.csv is not None or self.edges is not None:
            from ..analysis import edges, export, to_networkx

            if self.csv is not None:
                export(table(), self.csv)
            if self.edges is not None:
                network: Any = partial(edges, se=se) if self.edges.lower().endswith(".csv") else to_networkx
                export(network(result, standardised=bool(view.standardised)), self.edges)
        if self.plot is not None or self.report is not None:
            from .. import plot

            if self.plot is not None:
                model = getattr(result, "model", None) or next(iter(result.fits.values())).model
                draw: Any = partial(plot.network, **view.of(result)) if hasattr(model, "pairs") else plot.intervals
                draw(result, self.plot)
            if self.report is not None:
                plot.report(result, self.report, *more, **view.of(result))


@dataclass(frozen=True)
class Questions:
    wald: list[str] | None = None
    errors: list[str] | None = None
    corrected: bool = False
    criteria: bool = False
    centrality: bool = False
    predictability: bool = False
    check: bool = False
    bootstrap: int | None = None
    stability: bool = False

    def asked(self) -> list[str]:
        return [name for name, value in vars(self).items() if value]

    def answer(self, name: str, fit: Any, seed: int, view: View) -> tuple[Any, str, Any]:
        """The result, its text, and its JSON."""
        from .. import analysis

        if name == "wald":
            tests = {text: analysis.wald(fit, options.split([text], fit.names)) for text in self.wald or ()}
            rows = [{"hypothesis": text, "statistic": t.statistic, "df": t.df, "p": t.p} for text, t in tests.items()]
            notes = dict.fromkeys(note for test in tests.values() for note in test.notes if note not in fit.notes)
            return None, "\n".join([as_text("Wald tests that these are all zero", rows), *notes]), rows
        if name == "errors":
            chosen = analysis.contrasts(fit, options.split(self.errors, fit.names))
            return None, chosen.summary(notes=False), _parameters(chosen, True)
        if name == "criteria":
            row = analysis.information_criteria(fit)._asdict()
            return None, as_text("Composite-likelihood information criteria", [{"": "", **row}]), row
        if name == "corrected":
            rows = _records(
                analysis.edges(fit, se=True, standardised=bool(view.standardised)).drop(columns=["source", "target"])
            )
            return (
                None,
                as_text("Edges, with p-values corrected by Holm's method and for false discoveries", rows),
                rows,
            )
        if name == "centrality":
            rows = _records(analysis.centrality(fit, **view.of(fit)))
            return None, as_text("Centrality" + " from standardised edges" * bool(view.standardised), rows), rows
        if name == "predictability":
            rows = _records(analysis.predictability(fit))
            return None, as_text("Predictability from the other variables", rows), rows
        if name == "check":
            check = analysis.check_fit(fit, seed=seed)
            record = {"draws": check.draws, "passed": check.passed, "frequencies": _records(check.to_frame())}
            if isinstance(check, analysis.ClassCheck):
                record |= {"g2": check.g2, "df": check.df, "p": check.p, "residuals": check.residuals.tolist()}
            return check, check.summary(notes=False), record
        if name == "stability":
            statistic = "strength" if hasattr(fit.model, "pairs") else None
            found = analysis.stability(fit, statistic, standardised=view.standardised, seed=seed)
            return (
                found,
                found.summary(notes=False),
                {"coefficient": found.coefficient, "fractions": _records(found.to_frame())},
            )
        draws = analysis.bootstrap(fit, resamples=self.bootstrap or 0, seed=seed)
        return (
            draws,
            draws.summary(notes=False, full=view.full),
            {"resamples": self.bootstrap, "failed": draws.failed, "parameters": _records(draws.to_frame())},
        )

    def answer_all(self, fit: Any, shown: Any, seed: int, view: View, answers: "Answers") -> None:
        """`shown` is the fit in the convention that is printed."""
        for name in self.asked():
            try:
                result, text, answers.record[name] = self.answer(
                    name, shown if name in ("wald", "errors") else fit, seed, view
                )
            except InputError as error:
                if fit.converged:
                    raise
                answers.notes.append(f"--{name} was skipped. {error}")
                continue
            answers.texts.append(text)
            answers.results += [] if result is None else [result]
            answers.note(getattr(result, "notes", ()))


@dataclass
class Answers:
    """What a command has found so far. If `leading`, its notes come before the text."""

    texts: list[str]
    record: dict[str, Any]
    notes: list[str]
    leading: bool
    results: list[Any] = field(default_factory=list)

    def note(self, notes: Iterable[str]) -> None:
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]

    @contextmanager
    def printed(self, as_json: bool) -> Iterator[None]:
        """Print them at the end, with any warnings as notes. A full disk must not cost the printed result too."""
        with collected_warnings() as doubts:
            try:
                yield
            finally:
                self.note(doubt for doubt in doubts if doubt not in map(printable, self.notes))
                print_notes(self.notes if self.leading else ())
                if as_json:
                    print_json(plain(self.record | {"notes": self.notes}))
                else:
                    print(*self.texts, sep="\n\n", flush=True)
                print_notes(() if self.leading else self.notes)


def _records(frame: Any) -> list[dict[str, Any]]:
    return frame.reset_index().to_dict("records")


def as_text(title: str, rows: list[dict[str, Any]]) -> str:
    from ..results.estimates import aligned, cell

    def shown(name: str, value: Any) -> str:
        return cell(name, value) if isinstance(value, float) else printable(value)

    return (
        "\n".join([title, "", *aligned([[name, *(shown(name, row[name]) for row in rows)] for name in rows[0]])])
        if rows
        else title
    )


def _parameters(shown: Any, se: bool) -> list[dict[str, Any]]:
    from ..results.estimates import uncertainty_of

    rows = zip(shown.names, shown.theta, shown.se if se else [math.nan] * len(shown.theta), strict=True)
    records = [{"name": name, "estimate": estimate, "se": error} for name, estimate, error in rows]
    if se and uncertainty_of(shown).is_debiased:
        return [record | {"debiased": value} for record, value in zip(records, shown.debiased, strict=True)]
    return records


def _description(fit: Any, model: str) -> dict[str, Any]:
    return {
        "model": getattr(fit.model, "kind", model),
        "estimator": fit.settings["estimator"],
        "coding": dict(fit.coding),
        "device": fit.device,
    }


def show_fit(
    fit: Any,
    model: str,
    se: bool,
    spins: bool,
    notes: list[str],
    questions: Questions,
    files: Files,
    view: View,
    as_json: bool,
) -> None:
    from ..results.estimates import has_sections

    shown = fit.to_spins() if spins else fit
    record = {"status": fit.status, **_description(fit, model), "n": fit.n, "spins": spins, "objective": fit.objective}
    record |= {"notes": None, "parameters": _parameters(shown, se) if as_json else None}
    is_long = has_sections(fit)
    answers = Answers([shown.summary(se=se, notes=False, full=view.full)], record, [*fit.notes, *notes], is_long)
    with answers.printed(as_json):
        Files(files.out, None, None, None, None).write(fit, None, se, [], view)  # before any long resampling
        questions.answer_all(fit, shown, fit.settings["seed"], view, answers)
        Files(**vars(files) | {"out": None}).write(fit, lambda: shown.to_frame(se=se), se, answers.results, view)


def show_groups(result: Any, model: str, se: bool, files: Files, view: View, as_json: bool) -> None:
    from ..analysis.group_result import has_long_summary
    from ..results.estimates import has_errors

    se = se and all(has_errors(fit) for fit in result.fits.values())
    record = _groups_record(result, model, se) if as_json else {}
    answers = Answers(
        [result.summary(notes=False, full=view.full)], record, list(result.notes), has_long_summary(result)
    )
    with answers.printed(as_json):
        files.write(result, result.to_frame, se, [], view)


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
