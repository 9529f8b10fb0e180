"""`ebmjax sample`, which draws from a saved fit."""

import math
from typing import Annotated, Any

import typer

from ...errors import InputError
from .. import lookup, options, parsing
from ..options import option
from ..output import print_csv, print_json, using_saved_fit

_DEFAULT_DRAWS = 1000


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
    from ...latent import GraphFit, HMMFit, LatentFit

    fit = lookup.load_fit(saved, model, accepts_family=True)
    chains = parsing.without_none(init=init, tempering=tempering)
    if lookup.is_family(fit):
        if clamp or features is not None or length is not None:
            raise InputError("A family's sequences are drawn whole, without --clamp, --features or --length.")
        if options.was_typed(context, "sweeps"):  # Otherwise a family has a default of its own.
            chains["sweeps"] = sweeps
        _print_sequences(fit, n or _DEFAULT_DRAWS, {"method": method, "seed": seed, **chains}, as_json)
        return
    is_latent = isinstance(fit, LatentFit)
    is_hmm = isinstance(fit, HMMFit)
    is_undirected_graph = isinstance(fit, GraphFit) and not fit.graph.directed
    if is_hmm != (length is not None):
        raise InputError(
            "--length gives the steps in a sequence. A hidden Markov model needs it, and no other takes it."
        )
    settings: dict[str, Any] = {"method": method, "sweeps": sweeps}
    if not is_latent:
        if fit.model.conditional and features is None:
            raise InputError("This model is conditional. Give a table of its features with --features FILE.")
        settings |= {"y": features, "clamp": _clamped_labels(clamp or [], list(fit.coding)) or None, **chains}
    elif clamp or features is not None or chains:
        raise InputError("A latent model's rows are drawn whole, without --clamp, --features, --init or --tempering.")
    elif not is_undirected_graph:
        if method not in ("auto", "exact"):
            raise InputError(f"This model's draws are always exact. Leave out --method {method}.")
        settings = {"length": length} if is_hmm else {}
    if n is None and features is None and init is None:
        n = max(round(fit.n), 1) if math.isfinite(fit.n) else _DEFAULT_DRAWS
    with using_saved_fit(fit) as notes:
        table = fit.sample(n, **settings, seed=seed)
        rows = table.astype(object).to_numpy().tolist()
        if as_json:
            print_json({"columns": list(table), "rows": rows, "notes": notes.all()})
        else:
            print_csv(list(table), rows)


def _print_sequences(family: Any, n: int, settings: dict[str, Any], as_json: bool) -> None:
    with using_saved_fit(family.fit) as notes:
        sequences = family.sample(n, **settings)
        if as_json:
            print_json({"sequences": sequences, "notes": notes.all()})
        else:
            print("".join(f">draw_{i}\n{text}\n" for i, text in enumerate(sequences, 1)), end="", flush=True)


def _clamped_labels(clamp: list[str], names: list[str]) -> dict[str, str]:
    """The label of each clamped column, from items COL=LABEL. A column's name may hold an equals sign."""
    labels = {}
    for item in clamp:
        matching = [name for name in names if item.startswith(f"{name}=")]
        name = max(matching, key=len, default=item.split("=")[0])
        label = item[len(name) + 1 :]
        if not label:
            raise InputError(f"--clamp takes COL=LABEL; got {item!r}.")
        labels[name] = label
    return labels
