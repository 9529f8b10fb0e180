"""`ebmjax sample`."""

import math
from typing import Annotated, Any

import typer

from ..errors import InputError
from . import options
from .options import option
from .output import print_csv, print_json, using


def run(
    saved: options.Saved,
    n: Annotated[
        int | None,
        typer.Option("-n", help="How many rows. Default: as many as were fitted, or 1,000 after exact moments.", min=1),
    ] = None,
    clamp: Annotated[list[str] | None, option("Hold a variable at a label. Repeatable.", "COL=LABEL")] = None,
    features: Annotated[str | None, option("For a conditional model, a table of y: one draw per row.", "FILE")] = None,
    method: Annotated[str, typer.Option(help="auto, exact or gibbs.", metavar="NAME")] = "auto",
    sweeps: options.Sweeps = 200,
    seed: options.Seed = 0,
    length: Annotated[int | None, option("For a hidden Markov model, the steps in each sequence.", "N")] = None,
    model: options.OwnModel = None,
    as_json: options.Json = False,
) -> None:
    """Draw rows from a saved fit, and print them as CSV."""
    fit = options.load_fit(saved, model)
    kind = getattr(fit, "_kind", None)
    if (kind == "hmm") != (length is not None):
        raise InputError(
            "--length gives the steps in a sequence. A hidden Markov model needs it, and no other takes it."
        )
    settings: dict[str, Any] = {"method": method, "sweeps": sweeps}
    if kind is None:
        if fit.model.conditional and features is None:
            raise InputError("This model is conditional. Give a table of its features with --features FILE.")
        settings |= {"y": features, "clamp": _held(clamp or [], list(fit.coding)) or None}
    elif clamp or features is not None:
        raise InputError("A latent model's rows are drawn whole, so it takes neither --clamp nor --features.")
    elif kind != "graph" or fit.graph.directed:
        if method not in ("auto", "exact"):
            raise InputError(f"This model's draws are always exact. Leave out --method {method}.")
        settings = {"length": length} if kind == "hmm" else {}
    if n is None and features is None:
        n = max(round(fit.n), 1) if math.isfinite(fit.n) else 1000
    with using(fit) as notes:
        table = fit.sample(n, **settings, seed=seed)
        rows = table.astype(object).to_numpy().tolist()
        if as_json:
            print_json({"columns": list(table), "rows": rows, "notes": notes()})
        else:
            print_csv(list(table), rows)


def _held(clamp: list[str], names: list[str]) -> dict[str, str]:
    held = {}
    for item in clamp:
        name = max((name for name in names if item.startswith(f"{name}=")), key=len, default=item.split("=")[0])
        if not (label := item[len(name) + 1 :]):
            raise InputError(f"--clamp takes COL=LABEL; got {item!r}.")
        held[name] = label
    return held
