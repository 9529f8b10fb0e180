"""`ebmjax sweep`, which compares estimators over many models, or on simulated tables."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from ...errors import InputError, listing, unknown
from .. import cluster, lookup, options, parsing
from ..options import option
from ..output import print_json, print_notes, rows_of

_DEFAULT_DRAWS = 1000
_MOST_NUMBERS = 2**28  # in all the drawn parameter vectors together


def run(
    model: Annotated[str | None, option(f"{options.MODELS} Default: three-site.", "NAME")] = None,
    estimators: options.Estimators = None,
    sites: options.Sites = None,
    states: options.States = None,
    features: options.FeatureCount = None,
    hidden: options.Hidden = None,
    order: options.Order = None,
    draws: Annotated[
        int | None, option("How many parameter vectors to draw. Default: 1,000, or 1 with --rows.", "N")
    ] = None,
    scale: Annotated[float, typer.Option(help="The drawn parameters' standard deviation.", metavar="X", min=0)] = 1.0,
    thetas: Annotated[str | None, option("Read the parameter vectors from a table, one a row.", "FILE")] = None,
    saved: Annotated[str | None, typer.Option("--fit", help="Take the model and θ from a fit.", metavar="FIT")] = None,
    statistics: Annotated[
        list[str] | None, option("More columns: trace, variances, eigenvalues, bounds.", "A,B")
    ] = None,
    rows: Annotated[list[str] | None, option("Draw and fit tables of these sizes.", "100,1000")] = None,
    datasets: Annotated[int, typer.Option(help="With --rows, how many tables of each size.", metavar="N")] = 1000,
    l2: options.L2 = None,
    select: Annotated[str | None, option("With --rows, fit by a lasso chosen by ebic, cv or cv-1se.", "HOW")] = None,
    seed: options.Seed = 0,
    out: Annotated[str | None, option("Write all results here. An interrupted sweep resumes from it.", "CSV")] = None,
    devices: options.Devices = None,
    distributed: options.Distributed = False,
    as_json: options.Json = False,
    fixed: Annotated[list[str] | None, option("Parameters that are known, and not estimated.", "A,B")] = None,
    method: Annotated[str, typer.Option(help="exact, gibbs or auto.", metavar="NAME")] = "exact",
    draws_each: Annotated[int | None, option("If they are sampled, the states to draw from each model.", "N")] = None,
    sweeps: Annotated[int | None, option("With gibbs, the sweeps of burn-in.", "N")] = None,
) -> None:
    """Compare estimators' covariances over many models, or with --rows their errors on simulated tables."""
    arguments = dict(locals())
    from ...io.writing import check_writable

    if sum(source is not None for source in (draws, thetas, saved)) > 1:
        raise InputError("Give only one of --draws, --thetas and --fit.")
    if (rows and statistics) or ((l2 is not None or select) and not rows):
        raise InputError("--l2 and --select need --rows, and --statistics cannot go with it.")
    arguments["writes_files"] = cluster.join(distributed)
    if out is not None:
        check_writable(out, sparing=[thetas, saved])
    chosen_estimators = lookup.find_estimators(estimators, "nodewise" if select else "ml,pl,rm")
    if select:
        from ...analysis import Lasso

        chosen_estimators = {
            f"lasso({label})": Lasso(estimator, select=select) for label, estimator in chosen_estimators.items()
        }
    chosen_model, y, vectors = _model_and_thetas(arguments)
    keywords = {"y": y, "method": method, "seed": seed}
    keywords |= parsing.without_none(fixed=parsing.split(fixed), draws=draws_each, sweeps=sweeps)
    compare = _simulate if rows else _sweep
    compare(chosen_model, chosen_estimators, vectors, keywords, arguments)


def _model_and_thetas(arguments: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """The model, its rows of y or None, and the parameter vectors, [M, P]: a fit's, a file's, or random ones."""
    import numpy as np

    if arguments["saved"] is not None:
        fit = lookup.load_fit(arguments["saved"], arguments["model"])
        if fit.model.conditional or not fit.converged:
            raise InputError("--fit needs a fit that converged and has no features. For a conditional one, use Python.")
        return fit.model, None, fit.theta[None]
    model, y = lookup.sized_model(arguments["model"] or "three-site", arguments)
    count = arguments["draws"]
    if count is None:
        count = 1 if arguments["rows"] else _DEFAULT_DRAWS
    most_draws = _MOST_NUMBERS // model.size
    if not 1 <= count <= most_draws:
        raise InputError(f"--draws must be from 1 to {most_draws:,} for this model; got {count:,}.")
    if arguments["thetas"] is not None:
        return model, y, _read_thetas(arguments["thetas"], model.names)
    return model, y, np.random.default_rng(arguments["seed"]).normal(0, arguments["scale"], (count, model.size))


def _sweep(
    model: Any, estimators: dict[str, Any], thetas: Any, keywords: dict[str, Any], arguments: Mapping[str, Any]
) -> None:
    """Compare the estimators' asymptotic covariances at each parameter vector, and print a summary."""
    from ...theory import sweep
    from ...theory.sweeps.result import sweep_digest, sweep_notes

    out = arguments["out"]
    statistics = _statistics(arguments["statistics"], model, estimators, keywords["y"])
    result = sweep(model, estimators, thetas, statistics=statistics, out=out, devices=arguments["devices"], **keywords)
    notes = [f"Resumed: {result.resumed:,} models were read from {out!r}."] if result.resumed else []
    notes += sweep_notes(result)
    if arguments["statistics"] and out is None:
        notes.append("The statistics go only to a file: add --out CSV.")
    if arguments["as_json"]:
        print_json({"models": len(thetas), "estimators": sweep_digest(result), "notes": notes})
    else:
        print(result.summary(notes=False), flush=True)
    print_notes(notes)


def _simulate(
    model: Any, estimators: dict[str, Any], thetas: Any, keywords: dict[str, Any], arguments: Mapping[str, Any]
) -> None:
    """Fit tables that are drawn at each parameter vector, and print the estimators' errors."""
    from ...theory import simulate
    from ...theory.simulations.csv_file import check_replaceable, write_simulation
    from ...theory.simulations.result import simulation_columns

    sizes = parsing.split(arguments["rows"])
    if not sizes or not all(size.strip().isdecimal() for size in sizes):
        raise InputError(f"--rows takes whole numbers, such as 100,1000; got {listing(arguments['rows'])}.")
    datasets = arguments["datasets"]
    out = arguments["out"]
    keywords |= {
        "n": list(map(int, sizes)),
        "datasets": datasets,
        "l2": arguments["l2"],
        "devices": arguments["devices"],
    }
    if len(thetas) > 1:
        study = simulate(model, estimators, thetas, out=out, **keywords)
        notes = [f"Resumed: {study.resumed:,} models were read from {out!r}."] if study.resumed else []
        notes += study.notes
        if arguments["as_json"]:
            print_json({"datasets": datasets, "results": study.to_frame().to_dict("records"), "notes": notes})
        else:
            print(study.summary(notes=False), flush=True)
        print_notes(notes)
        return
    if out is not None:
        check_replaceable(out)
    result = simulate(model, estimators, thetas[0], **keywords)
    try:
        if out is not None and arguments["writes_files"]:
            write_simulation(out, result)
    finally:  # The result is printed even if the file cannot be written.
        if arguments["as_json"]:
            columns = {name: column.tolist() for name, column in simulation_columns(result).items()}
            print_json({"datasets": datasets, "results": rows_of(columns), "notes": result.notes})
        else:
            print(result.summary(notes=False), flush=True)
        print_notes(result.notes)


def _read_thetas(path: str, names: tuple[str, ...]) -> Any:
    """The parameter vectors in a table's rows, with its columns matched to the parameters' names."""
    from ...data.covariates import read_features
    from ...io import read_table
    from ...theory.arguments import parameter_columns

    sheet = read_table(path)
    return read_features(sheet, parameter_columns(names, sheet.names, repr(path)))[0]


def _statistics(names: list[str] | None, model: Any, labels: Any, y: Any) -> dict[str, Any]:
    """The `statistics` of `sweep` that these names stand for. A statistic of Σ has a column for each estimator."""
    import jax.numpy as jnp

    from ...theory import bound_coefficients

    def of_covariance(function: Any, label: str) -> Any:
        return lambda member: function(member.sigma[label])

    functions = {"trace": jnp.trace, "variances": jnp.diagonal, "eigenvalues": jnp.linalg.eigvalsh}
    statistics: dict[str, Any] = {}
    for name in parsing.split(names) or []:
        if name == "bounds":
            statistics["l"] = lambda member: bound_coefficients(model, member.params, y)[0]
            statistics["h"] = lambda member: bound_coefficients(model, member.params, y)[1]
        elif name in functions:
            statistics |= {f"{name}[{label}]": of_covariance(functions[name], label) for label in labels}
        else:
            raise unknown("statistic", name, [*functions, "bounds"])
    return statistics
