"""`ebmjax sample`."""

from typing import Annotated, Any

import typer

from ..errors import InputError
from . import options
from .options import option
from .output import print_csv, print_json, using


def run(
    saved: options.Saved,
    n: Annotated[int | None, typer.Option("-n", help="How many rows. Default: as many as were fitted.", min=1)] = None,
    clamp: Annotated[list[str] | None, option("Hold a variable at a label. Repeatable.", "COL=LABEL")] = None,
    features: Annotated[str | None, option("For a conditional model, a table of y: one draw per row.", "FILE")] = None,
    method: Annotated[str, typer.Option(help="auto, exact or gibbs.", metavar="NAME")] = "auto",
    sweeps: options.Sweeps = 200,
    seed: options.Seed = 0,
    model: options.OwnModel = None,
    as_json: options.Json = False,
) -> None:
    """Draw rows from a saved fit, and print them as CSV."""
    fit = options.load_fit(saved, model)
    if fit.model.conditional and features is None:
        raise InputError("This model is conditional. Give a table of its features with --features FILE.")
    held: dict[str, Any] = {}
    for item in clamp or []:
        name = max((name for name in fit.coding if item.startswith(f"{name}=")), key=len, default=item.split("=")[0])
        if not (label := item[len(name) + 1 :]):
            raise InputError(f"--clamp takes COL=LABEL; got {item!r}.")
        held[name] = label
    if n is None and features is None:
        n = max(round(fit.n), 1)
    with using(fit) as notes:
        table = fit.sample(n, y=features, clamp=held or None, method=method, sweeps=sweeps, seed=seed)
        rows = table.astype(object).to_numpy().tolist()
        if as_json:
            print_json({"columns": list(fit.coding), "rows": rows, "notes": notes()})
        else:
            print_csv(list(fit.coding), rows)
