"""`ebmjax verify`, which checks a model's and an estimator's derivatives."""

import math
from typing import Any

import typer

from ...errors import InputError, printable
from .. import lookup, options
from ..output import UNTRUSTWORTHY, print_json, print_notes

_ROWS = 16
_MOST_STATES = 256  # for the checks that loop over every state


def run(
    model: options.ModelName = "ising",
    estimators: options.Estimators = None,
    sites: options.Sites = None,
    states: options.States = None,
    features: options.FeatureCount = None,
    hidden: options.Hidden = None,
    order: options.Order = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Check autodiff against Marlin and de Freitas's closed forms, at random parameters. Exit 3 if they differ."""
    arguments = dict(locals())
    import numpy as np

    from ...estimators.consistency import inconsistency_notes
    from ...theory.equation_checks.derivatives import DIFFERENCE_TOLERANCE, TOLERANCE

    built, y = lookup.sized_model(model, arguments)
    rng = np.random.default_rng(seed)
    spread = min(0.5, 2 / math.sqrt(len(built.sizes)))  # This keeps a site's log-odds moderate, however many sites.
    theta = built.flatten(built.params) + rng.normal(0, spread, built.size)
    x = _possible_rows(built, theta, y, rng)
    checks = []
    notes = []
    for label, estimator in lookup.find_estimators(estimators, "ml,pl,rm,gsm,mpf,composite").items():
        try:
            errors = _errors(built, estimator, theta, x, y)
        except InputError as error:
            if estimators or label == "pl":
                raise
            notes.append(f"Skipped {label}. {error}")
            continue
        notes += [f"{label}: {warning}" for warning in inconsistency_notes(estimator, built.sizes)]
        for check, size in errors.items():
            limit = DIFFERENCE_TOLERANCE if check == "finite differences" else TOLERANCE
            checks.append({"estimator": label, "check": check, "error": size, "limit": limit, "passed": size < limit})
    passed = all(check["passed"] for check in checks)
    if not passed:
        notes.append(
            "Look for a wrong site_energies, custom_jvp or stop_gradient, arithmetic in float32, or a NaN. A kink in "
            "the energy can also fail the finite differences."
        )
    if as_json:
        print_json({"passed": passed, "checks": checks, "notes": notes})
    else:
        _print_checks(checks)
    print_notes(notes)
    if not passed:
        raise typer.Exit(UNTRUSTWORTHY)


def _print_checks(checks: list[dict[str, Any]]) -> None:
    from ...results.estimates import aligned

    rows = [["check", "relative error", "limit", ""]]
    for check in checks:
        name = printable(f"{check['estimator']}: {check['check']}")
        rows.append([name, f"{check['error']:.1e}", f"{check['limit']:.0e}", "ok" if check["passed"] else "FAILED"])
    print("\n".join(aligned(list(zip(*rows, strict=True)))), flush=True)


def _possible_rows(model: Any, theta: Any, y: Any, rng: Any) -> Any:
    """Uniformly random rows, or the model's own draws where it rules some out."""
    import numpy as np

    from ...fitting.result.fit import energies_of
    from ...sampling import sample

    x = rng.integers(0, model.sizes, (_ROWS, len(model.sizes)))
    rows_of_y = [None] if y is None else y
    if all(np.isfinite(energies_of(model, theta, x, row)).all() for row in rows_of_y):
        return x
    return sample(model, model.unflatten(theta), _ROWS, y=None if y is None else np.resize(y, (_ROWS, y.shape[1])))


def _errors(model: Any, estimator: Any, theta: Any, x: Any, y: Any) -> dict[str, float]:
    """The relative error of each check, by its name."""
    import numpy as np

    from ...theory import check_derivatives
    from ...theory.equation_checks.special_forms import special_form_errors

    y_of_rows = None if y is None else np.resize(y, (len(x), *y.shape[1:]))
    derivatives = check_derivatives(model, estimator, theta, x, y_of_rows)
    errors = {
        "score, Eq. 3.6": derivatives.score_error,
        "Hessian, Eq. 3.7": derivatives.hessian_error,
        "finite differences": derivatives.difference_error,
    }
    if derivatives.passed and math.prod(model.sizes) <= _MOST_STATES:
        errors |= special_form_errors(model, estimator, theta, y)
    return errors
