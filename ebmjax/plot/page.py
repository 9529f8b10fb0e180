"""A report of a fit as one HTML page, which needs no other file and runs no script."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..analysis import (
    Bootstrap,
    ClassCheck,
    FitCheck,
    GroupComparison,
    Stability,
    centrality,
    check_fit,
    predictability,
)
from ..analysis.checks.latent_classes import g2_in_words
from ..analysis.groups.result import overall_rows, term_columns, titled_fits
from ..analysis.networks.node_groups import node_groups
from ..analysis.networks.weights import scale_warnings
from ..errors import InputError, warn
from ..fitting import Fit
from ..fitting.result.fit import ended_as_asked
from ..inference.known import Withheld
from ..io.writing import PathLike, atomic_writer, check_writable
from ..latent import ClassFit, ClassRegression, HMMFit, Selection
from ..latent.results.selection import selection_columns
from ..runtime.progress import with_progress
from ..version import __version__
from . import latent, learning, networks, nodes, studies
from .markup import HEAD, collapsible_table, figure, frame_table, note_list, table, tag

_MOST_VARIABLES_WITH_CENTRALITY = 200


@with_progress
def report(
    result: Any,
    path: PathLike,
    *more: Bootstrap | Stability | FitCheck,
    groups: Any = None,
    standardised: bool | None = None,
) -> None:
    """Write one self-contained page with a result's notes, coding, figures and tables, and a check of the fit.

    The result is a fit, a comparison of groups, latent classes, an HMM, or a `Selection` of those. `more` adds the
    results of `bootstrap` and `stability`, or a `check_fit` that is already made. A failed check heads the page.
    `groups` and `standardised` are as for `centrality`.
    """
    kinds = Fit | GroupComparison | ClassFit | HMMFit | Selection
    if not isinstance(result, kinds) or not all(isinstance(m, Bootstrap | Stability | FitCheck) for m in more):
        raise InputError("report takes a fit or a comparison of groups, a path, and then any bootstraps or checks.")
    check_writable(path)
    page = "\n".join([HEAD, *_sections(result, more, groups, standardised)])
    with atomic_writer(path) as file:
        file.write(page.encode())


def _sections(result: Any, more: Sequence[Any], groups: Any, standardised: bool | None) -> Iterator[str]:
    """The HTML of the page, from its title to its footer."""
    selection = result if isinstance(result, Selection) else None
    result = result if selection is None else selection.best.checked()
    fits = titled_fits(result) if isinstance(result, GroupComparison) else {"": result}
    first = next(iter(fits.values()))
    is_network = isinstance(first, Fit) and first.model.definition.places is not None
    node_groups(list(first.coding), groups)  # this refuses faulty groups before any slow work
    scale_notes = scale_warnings(first, standardised) if is_network else ()
    for message in scale_notes:
        warn(message)
    given_check = next((extra for extra in more if isinstance(extra, FitCheck) and len(fits) == 1), None)
    checks = {name: given_check or _check_or_error(fit) for name, fit in fits.items()}

    heading = result.heading
    yield tag("title", heading[0]) + "</head><body>"
    yield tag("h1", heading[0], None if ended_as_asked(result) else "failed")
    yield tag("p", heading[1], "lead")
    for name, check in checks.items():
        if isinstance(check, FitCheck) and not check.passed:
            title = tag("strong", f"The check of the fit to {name} failed." if name else "The check of the fit failed.")
            yield f'<div class="faults">{title} {tag("span", " ".join(check.faults))}</div>'
    yield note_list([*scale_notes, *(selection.notes if selection else ()), *result.notes])
    yield "<h2>Coding</h2>" + "".join(tag("p", line) for line in str(result.coding).split("\n"))
    if isinstance(result, GroupComparison):
        yield "<h2>Tests</h2>" + table(overall_rows(result))
        yield collapsible_table("Term by term", result.names, term_columns(result))
    if selection is not None:
        yield "<h2>How many</h2>" + table(zip(*selection_columns(selection), strict=True))
    if is_network:
        yield from _network_sections(result, fits, more, {"groups": groups, "standardised": bool(standardised)})
    yield from _latent_sections(result) if isinstance(result, ClassFit | HMMFit) else _estimate_sections(result, fits)
    for name, check in checks.items():
        yield tag("h2", f"Check of the fit {name}") + _check_section(check)
    for extra in more:
        yield from _resampling_section(extra)
    yield tag("footer", f"ebmjax {__version__}") + "</body></html>"


def _network_sections(result: Any, fits: dict[str, Fit], more: Sequence[Any], options: dict[str, Any]) -> Iterator[str]:
    yield "<h2>Network</h2>"
    yield figure(partial(networks.network, **options), result, "The network. A wider line is a stronger coupling.")
    yield figure(partial(networks.heatmap, standardised=options["standardised"]), result, "The couplings as a matrix.")
    if not result.converged or len(result.coding) > _MOST_VARIABLES_WITH_CENTRALITY:
        return
    for name, fit in fits.items():
        shown = _bootstrap_of(fit, more) or fit
        yield tag("h2", f"Centrality {name}")
        yield figure(partial(nodes.centrality, **options), shown, "How strongly each variable is connected.")
        yield frame_table("Centrality", centrality(fit, **options))
        try:
            yield frame_table("Predictability from the other variables", predictability(fit))
        except InputError as error:
            yield tag("p", f"Predictability was left out. {error}", "lead")


def _bootstrap_of(fit: Fit, results: Sequence[Any]) -> Bootstrap | None:
    """The first of the results that is a bootstrap of this fit."""
    for result in results:
        if isinstance(result, Bootstrap) and np.array_equal(result.fit.theta, fit.theta):
            return result
    return None


def _estimate_sections(result: Any, fits: dict[str, Fit]) -> Iterator[str]:
    with_errors = all(fit.errors.ready and not isinstance(fit.errors, Withheld) for fit in fits.values())
    yield "<h2>Estimates</h2>"
    if with_errors:
        yield figure(studies.intervals, result, "Estimates with their sandwich intervals.")
    for name, fit in fits.items():
        yield collapsible_table(
            f"All {fit.model.size:,} parameters {name}", fit.names, fit.to_dict(0.95, se=with_errors)
        )
    for name, fit in fits.items():
        if fit.path is not None:
            yield tag("h2", f"Selection {name}")
            yield figure(studies.selection_path, fit, "The lasso path, and the choice along it.")
        if fit.history is not None:
            yield tag("h2", f"Training {name}")
            yield figure(learning.learning_curve, fit, "The learning curve.")


def _latent_sections(fit: ClassFit | HMMFit) -> Iterator[str]:
    with_errors = fit.errors.ready
    yield "<h2>Profiles</h2>" + "".join(tag("p", line) for line in fit.heading[2:4])
    caption = (
        "Each state's symbols, and the moves between states." if isinstance(fit, HMMFit) else "Each class's answers."
    )
    yield figure(latent.profiles, fit, caption) + frame_table("Profiles", fit.profile_table())
    if isinstance(fit, HMMFit):
        yield frame_table("Transitions, from each row to each column", fit.transition_table())
    yield collapsible_table(f"All {len(fit.theta):,} parameters", fit.names, fit.to_dict(0.95, se=with_errors))
    if isinstance(fit, ClassRegression) and with_errors:
        yield "<h2>Covariates</h2>" + frame_table("Log-odds of each class against class 0", fit.coefficient_table())
    if fit.recipe is not None and len(fit.shares) > 1:
        yield "<h2>Classification</h2>" + tag("p", f"The entropy is {fit.entropy:.3f}, where 1 is certainty.")
        yield frame_table("The mean posteriors of those assigned to each", fit.classification_table())


def _resampling_section(extra: Any) -> Iterator[str]:
    if isinstance(extra, Bootstrap):
        yield tag("h2", extra.heading[0].partition(":")[0]) + note_list(extra.notes)
        yield figure(studies.intervals, extra, f"{extra.heading[0]}.")
        yield collapsible_table((extra.subject or "estimates").capitalize(), extra.names, extra.to_dict(0.95))
    elif isinstance(extra, Stability):
        yield "<h2>Stability</h2>" + note_list(extra.notes)
        yield figure(studies.stability, extra, "The median and the 95% range, over subsamples.")


def _check_or_error(fit: Any) -> FitCheck | InputError:
    """The check of the fit, or the error that says why it cannot be checked."""
    try:
        return check_fit(fit)
    except InputError as error:
        return error


def _check_section(check: FitCheck | InputError) -> str:
    if isinstance(check, InputError):
        return tag("p", f"The fit was not checked. {check}", "lead")
    caption = f"The fitted model, checked against {check.compared_with}."
    text = note_list(check.notes) + figure(studies.fit_check, check, caption)
    if isinstance(check, ClassCheck):
        text += tag("p", g2_in_words(check)) + frame_table("Bivariate residuals", check.residual_table())
    return text
