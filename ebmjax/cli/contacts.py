"""`ebmjax contacts`."""

import sys
from typing import Annotated, Any

import typer

from ..errors import InputError, plural
from . import cluster, options
from .options import option
from .output import check_outputs, plain, print_csv, print_json, print_notes


def run(
    context: typer.Context,
    alignment: Annotated[
        str,
        typer.Argument(metavar="ALIGNMENT", help="FASTA, a2m, a3m or Stockholm, gzipped or not; or a saved result."),
    ],
    focus: Annotated[str | None, option("Model this record's residues, and number them as it does.", "NAME")] = None,
    alphabet: Annotated[
        str | None, option("protein, rna, dna or the letters. Default: tell from the content.", "X")
    ] = None,
    other_letters: Annotated[
        str, typer.Option(help="For X, B, Z…: drop the sequence, or gap.", metavar="HOW")
    ] = "drop",
    gaps: Annotated[str, typer.Option(help="Take a gap as a state, or ignore it.", metavar="HOW")] = "state",
    identity: Annotated[float, typer.Option(help="Sequences this alike share one weight.", metavar="X")] = 0.8,
    counts: Annotated[str | None, option("Read the sequences' weights, one a line.", "FILE")] = None,
    l2: Annotated[float | None, option("plmc's λ_e. Default: 0.2·(columns − 1), or 0.1 for sml.", "X")] = None,
    l2_fields: Annotated[float, typer.Option(help="plmc's λ_h.", metavar="X")] = 0.01,
    mutations: Annotated[
        list[str] | None, option("Print these changes' scores in place of the pairs'.", "A1G,…|all")
    ] = None,
    sequences: Annotated[str | None, option("Print these sequences' scores in place of the pairs'.", "FILE")] = None,
    tol: options.Tol = None,
    max_steps: options.MaxSteps = None,
    dtype: options.Dtype = None,
    devices: options.Devices = None,
    distributed: options.Distributed = False,
    checkpoint: options.Checkpoint = None,
    as_json: options.Json = False,
    out: Annotated[str | None, option("Save the result. Give it as ALIGNMENT to use it again.", "FIT")] = None,
    save_counts: Annotated[str | None, option("Write the sequences' weights.", "FILE")] = None,
    plot: Annotated[str | None, option("Draw the contact map to a png, pdf or svg file.", "PNG")] = None,
    estimator: Annotated[str, typer.Option(help="pl, or sml for a model to sample from.", metavar="NAME")] = "pl",
    held_out: Annotated[float, typer.Option(help="Leave this share of the sequences out.", metavar="X")] = 0.0,
    seed: options.Seed = 0,
    check: Annotated[str | None, option("Compare draws with the family, in a png, pdf or svg file.", "PNG")] = None,
    family: Annotated[
        str | None, option("For --check on a saved result, the alignment that it fitted.", "FILE")
    ] = None,
) -> None:
    """Fit a Potts model to a sequence family, and print each pair of columns' score in plmc's format."""
    check_outputs(
        {"out": out, "save-counts": save_counts, "plot": plot, "check": check, "checkpoint": checkpoint},
        [alignment, counts, sequences, family],
    )
    if mutations and sequences and not as_json:
        raise InputError("--mutations and --sequences each print a table. Give one of them, or add --json.")
    from .. import analysis, load
    from ..io.alignments import read_alignment, read_records
    from ..io.container import is_container

    if (family is not None) != (check is not None and is_container(alignment)):
        raise InputError(
            "--check on a saved result needs --family, the alignment that it fitted. Nothing else takes it."
        )
    if check is not None and gaps == "ignore":
        raise InputError("--check compares whole sequences, so a gap must be a state. Leave out --gaps.")
    writes = cluster.join(distributed)
    records = None if sequences is None else read_records(sequences)  # a fault is found before the fit
    natural: Any = family
    if is_container(alignment):
        uses = (
            "alignment",
            "mutations",
            "sequences",
            "as_json",
            "out",
            "save_counts",
            "plot",
            "check",
            "family",
            "seed",
        )
        for name in (name for name in context.params if name not in uses):
            if getattr(context.get_parameter_source(name), "name", None) == "COMMANDLINE":
                raise InputError(
                    f"{alignment!r} is fitted already, so --{name.replace('_', '-')} cannot apply. Give the alignment."
                )
        if not isinstance(result := load(alignment), analysis.Contacts):
            raise InputError(f"{alignment!r} is a saved fit of a table, not of an alignment.")
    else:
        natural = read_alignment(alignment, focus=focus, alphabet=alphabet, other_letters=other_letters)
        reading: dict[str, Any] = {"gaps": gaps, "identity": identity, "counts": counts, "held_out": held_out}
        reading |= {"estimator": estimator, "l2": l2, "l2_fields": l2_fields, "seed": seed}
        solving: dict[str, Any] = {"tol": tol, "max_steps": max_steps, "dtype": dtype, "checkpoint": checkpoint}
        result = analysis.contacts(natural, **reading, **solving, devices=devices)
    scored, checked, safe = {}, None, False
    try:
        if writes:
            _write(result, out, save_counts, plot)
        safe = out is not None or is_container(alignment)
        if mutations:
            scored["mutations"] = result.score_mutations(None if mutations == ["all"] else options.split(mutations))
        if records is not None:
            scored["sequences"] = result.score_sequences(records)
        if check is not None and writes:
            from ..plot import family_check

            checked = result.check(natural, seed=seed)
            family_check(checked, check)
    except InputError:
        if not safe:  # a full disk or a mistyped mutation must not cost the fit
            _show(result, {}, checked, as_json)
        raise
    _show(result, scored, checked, as_json)
    if not result.converged:
        raise typer.Exit(3)


def _write(result: Any, out: str | None, counts: str | None, picture: str | None) -> None:
    if out is not None:
        result.save(out)
    if counts is not None:
        result.save_counts(counts)
    if picture is not None:
        from ..plot import contact_map

        contact_map(result, picture)


def _show(result: Any, scored: dict[str, Any], checked: Any, as_json: bool) -> None:
    fit, used = result.fit, int((result.counts > 0).sum())
    if as_json:
        record = {name: getattr(fit, name) for name in ("status", "objective", "evaluations", "device")}
        record |= {"effective_size": result.effective_size, "n": used, "alphabet": result.alphabet}
        record |= {
            "focus": result.focus,
            "consensus": result.consensus,
            "positions": result.positions.tolist(),
            "notes": result.notes,
        }
        record |= {name: [{"name": k, "score": v} for k, v in values.items()] for name, values in scored.items()}
        if checked is not None:
            record["check"] = {"correlations": checked.to_frame().to_dict("index"), "notes": checked.notes}
        print_json(plain(record | {"scores": result.to_frame().to_dict("records")}))
    elif scored:
        (values,) = scored.values()
        print_csv([values.index.name, "score"], plain(list(values.items())))
    else:
        sys.stdout.write(result.to_text())
        sys.stdout.flush()
    work = f"The objective is {fit.objective:,.1f} after {plural(fit.evaluations, 'evaluation')}"
    work = f"sml took {plural(fit.steps, 'step')}" if fit.settings["estimator"] == "sml" else work
    print_notes(
        [
            f"{plural(used, 'sequence')} of {len(result.positions):,} columns, with an effective size of "
            f"{result.effective_size:,.1f}. {work} on {fit.device}.",
            *[f"There is no focus, so mutations are of the consensus, {result.consensus}."] * (result.focus is None),
            *result.notes,
            *([] if checked is None else [checked.in_words(), *checked.notes]),
        ]
    )
