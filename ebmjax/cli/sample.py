"""`ebmjax sample`."""

import math
from typing import Annotated, Any

import typer

from ..errors import InputError
from . import options
from .options import option
from .output import print_csv, print_json, using


def run(
    context: typer.Context,
    saved: options.Saved,
    n: Annotated[
        int | None,
        typer.Option("-n", help="How many rows. Default: as many as were fitted, or else 1,000.", min=1),
    ] = None,
    clamp: Annotated[list[str] | None, option("Hold a variable at a label. Repeatable.", "COL=LABEL")] = None,
    features: Annotated[str | None, option("For a conditional model, a table of y: one draw per row.", "FILE")] = None,
    method: Annotated[str, typer.Option(help="auto, exact or gibbs.", metavar="NAME")] = "auto",
    sweeps: options.Sweeps = 200,
    seed: options.Seed = 0,
    length: Annotated[int | None, option("For a hidden Markov model, the steps in each sequence.", "N")] = None,
    model: options.OwnModel = None,
    as_json: options.Json = False,
    init: Annotated[str | None, option("Start the chains at these rows or sequences.", "FILE")] = None,
    tempering: Annotated[bool | None, option("Temper the chains. Default: if plain ones do not mix.")] = None,
) -> None:
    """Draw rows from a saved fit, and print them as CSV. From a sequence family's, draw sequences as FASTA."""
    from ..latent.results import latent_kind

    fit = options.load_fit(saved, model, family=True)
    chains: dict[str, Any] = {
        name: value for name, value in {"init": init, "tempering": tempering}.items() if value is not None
    }
    if hasattr(fit, "consensus"):
        if clamp or features is not None or length is not None:
            raise InputError("A family's sequences are drawn whole, without --clamp, --features or --length.")
        if getattr(context.get_parameter_source("sweeps"), "name", None) == "COMMANDLINE":
            chains["sweeps"] = sweeps
        _print_sequences(fit, n or 1000, {"method": method, "seed": seed, **chains}, as_json)
        return
    kind = latent_kind(fit)
    if (kind == "hmm") != (length is not None):
        raise InputError(
            "--length gives the steps in a sequence. A hidden Markov model needs it, and no other takes it."
        )
    settings: dict[str, Any] = {"method": method, "sweeps": sweeps}
    if kind is None:
        if fit.model.conditional and features is None:
            raise InputError("This model is conditional. Give a table of its features with --features FILE.")
        settings |= {"y": features, "clamp": _held(clamp or [], list(fit.coding)) or None, **chains}
    elif clamp or features is not None or chains:
        raise InputError("A latent model's rows are drawn whole, without --clamp, --features, --init or --tempering.")
    elif kind != "graph" or fit.graph.directed:
        if method not in ("auto", "exact"):
            raise InputError(f"This model's draws are always exact. Leave out --method {method}.")
        settings = {"length": length} if kind == "hmm" else {}
    if n is None and features is None and init is None:
        n = max(round(fit.n), 1) if math.isfinite(fit.n) else 1000
    with using(fit) as notes:
        table = fit.sample(n, **settings, seed=seed)
        rows = table.astype(object).to_numpy().tolist()
        if as_json:
            print_json({"columns": list(table), "rows": rows, "notes": notes()})
        else:
            print_csv(list(table), rows)


def _print_sequences(family: Any, n: int, settings: dict[str, Any], as_json: bool) -> None:
    with using(family.fit) as notes:
        sequences = family.sample(n, **settings)
        if as_json:
            print_json({"sequences": sequences, "notes": notes()})
        else:
            print("".join(f">draw_{k}\n{text}\n" for k, text in enumerate(sequences, 1)), end="", flush=True)


def _held(clamp: list[str], names: list[str]) -> dict[str, str]:
    held = {}
    for item in clamp:
        name = max((name for name in names if item.startswith(f"{name}=")), key=len, default=item.split("=")[0])
        if not (label := item[len(name) + 1 :]):
            raise InputError(f"--clamp takes COL=LABEL; got {item!r}.")
        held[name] = label
    return held
