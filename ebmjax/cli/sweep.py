"""`ebmjax sweep`."""

import os
from typing import Annotated, Any

import typer

from ..errors import InputError, listing, unknown
from . import cluster, options
from .options import option
from .output import plain, print_json, print_notes

_MOST_NUMBERS = 2**28


def run(
    model: Annotated[str | None, option(f"{options.MODELS} Default: three-site.", "NAME")] = None,
    estimators: options.Estimators = None,
    sites: options.Sites = None,
    states: options.States = None,
    features: options.FeatureCount = None,
    hidden: options.Hidden = None,
    order: options.Order = None,
    draws: Annotated[int | None, option("How many parameter vectors to draw. Default: 1,000.", "N")] = None,
    scale: Annotated[float, typer.Option(help="Their standard deviation.", metavar="X", min=0)] = 1.0,
    thetas: Annotated[str | None, option("Read the parameter vectors from a table, one a row.", "FILE")] = None,
    saved: Annotated[str | None, typer.Option("--fit", help="Take the model and θ from a fit.", metavar="FIT")] = None,
    statistics: Annotated[
        list[str] | None, option("More columns: trace, variances, eigenvalues, bounds.", "A,B")
    ] = None,
    rows: Annotated[list[str] | None, option("Draw and fit tables of these sizes, at one θ.", "100,1000")] = None,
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
    draws_each: Annotated[int | None, option("With gibbs, the states to draw from each model.", "N")] = None,
    sweeps: Annotated[int | None, option("With gibbs, the sweeps of burn-in.", "N")] = None,
) -> None:
    """Compare estimators' covariances over many models, or with --rows their errors on simulated tables."""
    import numpy as np

    from .. import theory
    from ..io.writing import check_writable
    from ..theory.simulation_result import simulation_columns
    from ..theory.sweeping import sweep_digest, sweep_notes

    if sum(source is not None for source in (draws, thetas, saved)) > 1:
        raise InputError("Give only one of --draws, --thetas and --fit.")
    if (rows and statistics) or ((l2 is not None or select) and not rows):
        raise InputError("--l2 and --select need --rows, and --statistics cannot go with it.")
    if rows and (distributed or devices):
        raise InputError("--rows runs on one device. Leave out --devices and --distributed.")
    cluster.join(distributed)
    if out is not None:
        check_writable(out, sparing=[thetas, saved])
        if rows:
            _check_replaceable(out)
    chosen = options.find_estimators(estimators, "nodewise" if select else "ml,pl,rm")
    if select:
        from ..analysis import Lasso

        chosen = {f"lasso({label})": Lasso(estimator, select=select) for label, estimator in chosen.items()}
    if saved is not None:
        fit = options.load_fit(saved, model)
        if fit.model.conditional or not fit.converged:
            raise InputError("--fit needs a fit that converged and has no features. For a conditional one, use Python.")
        built, y, values = fit.model, None, fit.theta[None]
    else:
        shape = {"hidden": hidden, "order": order}
        built, y = options.sized_model(model or "three-site", sites, states, features, shape, seed)
        count = (1 if rows else 1000) if draws is None else draws
        if not 1 <= count <= _MOST_NUMBERS // built.size:
            raise InputError(
                f"--draws must be from 1 to {_MOST_NUMBERS // built.size:,} for this model; got {count:,}."
            )
        values = np.random.default_rng(seed).normal(0, scale, (count, built.size))
        values = values if thetas is None else _read_thetas(thetas, built.names)

    given = {"fixed": options.split(fixed), "draws": draws_each, "sweeps": sweeps}
    settings: dict[str, Any] = {
        "y": y,
        "method": method,
        "seed": seed,
        **{k: v for k, v in given.items() if v is not None},
    }
    if not rows:
        functions = _statistics(statistics, built, chosen, y)
        swept = theory.sweep(built, chosen, values, statistics=functions, out=out, devices=devices, **settings)
        notes = [f"Resumed: {swept.resumed:,} models were read from {out!r}."] if swept.resumed else []
        notes += sweep_notes(swept)
        notes += ["The statistics go only to a file: add --out CSV."] if statistics and out is None else []
        if as_json:
            print_json({"models": len(values), "estimators": plain(sweep_digest(swept)), "notes": notes})
        else:
            print(swept.summary(notes=False), flush=True)
        print_notes(notes)
        return
    if len(values) > 1:
        raise InputError(f"--rows takes one parameter vector, and there are {len(values):,}.")
    if not all(size.strip().isdecimal() for size in options.split(rows) or [""]):
        raise InputError(f"--rows takes whole numbers, such as 100,1000; got {listing(rows)}.")
    sizes = list(map(int, options.split(rows) or []))
    result = theory.simulate(built, chosen, values[0], sizes, datasets=datasets, l2=l2, **settings)
    columns = {name: column.tolist() for name, column in simulation_columns(result).items()}
    records = list(zip(*columns.values(), strict=True))
    try:
        if out is not None:
            from ..io.writing import write_csv

            write_csv(out, columns, records)
    finally:  # a full disk must not cost the printed result too
        if as_json:
            listed = [dict(zip(columns, record, strict=True)) for record in records]
            print_json({"datasets": datasets, "results": plain(listed), "notes": result.notes})
        else:
            print(result.summary(notes=False), flush=True)
        print_notes(result.notes)


def _read_thetas(path: str, names: tuple[str, ...]) -> Any:
    from ..data.covariates import read_features
    from ..io import read_table
    from ..theory.common import by_name

    sheet = read_table(path)
    return read_features(sheet, by_name(names, sheet.names, repr(path)))[0]


def _check_replaceable(path: str) -> None:
    """A long sweep's file must not be lost to a simulation's."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if not b"n,estimator,name,".startswith(file.read(17)):
                raise InputError(
                    f"{path!r} holds something other than a simulation. Delete it, or choose another path."
                )


def _statistics(wanted: list[str] | None, model: Any, labels: Any, y: Any) -> dict[str, Any]:
    import jax.numpy as jnp

    from ..theory import bound_coefficients

    of_sigma = {"trace": jnp.trace, "variances": jnp.diagonal, "eigenvalues": jnp.linalg.eigvalsh}
    functions: dict[str, Any] = {}
    for name in options.split(wanted) or []:
        if name == "bounds":
            functions |= {"lh"[k]: lambda m, k=k: bound_coefficients(model, m.params, y)[k] for k in (0, 1)}
        elif name in of_sigma:
            functions |= {f"{name}[{e}]": lambda m, f=of_sigma[name], e=e: f(m.sigma[e]) for e in labels}
        else:
            raise unknown("statistic", name, [*of_sigma, "bounds"])
    return functions
