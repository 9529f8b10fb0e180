"""`ebmjax contacts`, which fits a sequence family or uses a saved fit of one."""

import sys
from typing import Annotated, Any

import typer

from ...errors import InputError, collected_warnings, plural
from .. import cluster, options, parsing
from ..flags import flag_of
from ..options import option
from ..output import UNTRUSTWORTHY, check_outputs, json_ready, print_csv, print_json, print_notes

# The parameters that are keywords of `contacts`, and those that apply to a saved result.
_FITTING_KEYWORDS = {
    "gaps",
    "identity",
    "counts",
    "held_out",
    "estimator",
    "l2",
    "l2_fields",
    "seed",
    "tol",
    "max_steps",
    "dtype",
    "checkpoint",
    "devices",
}
_OPTIONS_FOR_SAVED_RESULTS = {
    "alignment",
    "mutations",
    "mutants",
    "sequences",
    "as_json",
    "out",
    "save_counts",
    "plot",
    "check",
    "family",
    "seed",
}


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
    l2: Annotated[
        float | None,
        option("The couplings' ridge penalty, plmc's λ_e. Default: 0.2·(columns − 1), or 0.1 for sml.", "X"),
    ] = None,
    l2_fields: Annotated[float, typer.Option(help="The fields' ridge penalty, plmc's λ_h.", metavar="X")] = 0.01,
    mutations: Annotated[
        list[str] | None, option("Print these changes' scores in place of the pairs'.", "A1G,…|all")
    ] = None,
    mutants: Annotated[str | None, option("Print this table of mutants, with a column of their scores.", "CSV")] = None,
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
        [alignment, counts, mutants, sequences, family],
    )
    if mutations and sequences and not as_json:
        raise InputError("--mutations and --sequences each print a table. Give one of them, or add --json.")
    if mutants is not None and (mutations or sequences or as_json):
        raise InputError("--mutants prints its own table. Leave out --mutations, --sequences and --json.")
    from ...analysis import contacts
    from ...io.alignment_formats import read_records
    from ...io.alignments import read_alignment
    from ...io.container import is_container
    from ...io.mutant_tables import read_mutant_table

    is_saved = is_container(alignment)
    if (family is not None) != (check is not None and is_saved):
        raise InputError(
            "--check on a saved result needs --family, the alignment that it fitted. Nothing else takes it."
        )
    if check is not None and gaps == "ignore":
        raise InputError("--check compares whole sequences, so a gap must be a state. Leave out --gaps.")
    writes_files = cluster.join(distributed)
    records = None if sequences is None else read_records(sequences)  # A fault in them is found before the fit.
    table = None if mutants is None else read_mutant_table(mutants)
    natural_sequences: Any = family
    if is_saved:
        result = _load(context, alignment)
    else:
        natural_sequences = read_alignment(alignment, focus=focus, alphabet=alphabet, other_letters=other_letters)
        keywords = {name: context.params[name] for name in _FITTING_KEYWORDS}
        result = contacts(natural_sequences, **keywords)

    scores = {}
    comparison = None
    is_on_disk = False
    try:
        if writes_files:
            _write(result, out, save_counts, plot)
        is_on_disk = out is not None or is_saved
        with collected_warnings() as notes_on_scores:
            if mutations:
                scores["mutations"] = result.score_mutations(None if mutations == ["all"] else parsing.split(mutations))
            if table is not None:
                scores["mutants"] = result.score_mutations(table.mutants)
            if records is not None:
                scores["sequences"] = result.score_sequences(records)
        if check is not None and writes_files:
            from ...plot import family_check

            comparison = result.check(natural_sequences, seed=seed)
            family_check(comparison, check)
    except InputError:
        if not is_on_disk:  # The fit must not be lost to a full disk or a mistyped mutation.
            _show(result, {}, comparison, as_json)
        raise
    _show(result, scores, comparison, as_json, table)
    print_notes(notes_on_scores)
    if not result.converged:
        raise typer.Exit(UNTRUSTWORTHY)


def _load(context: typer.Context, path: str) -> Any:
    """The saved `Contacts`. A flag that only applies to a new fit is an error."""
    from ... import analysis, load

    for name in context.params:
        if name not in _OPTIONS_FOR_SAVED_RESULTS and options.was_typed(context, name):
            raise InputError(f"{path!r} is fitted already, so {flag_of(name)} cannot apply. Give the alignment.")
    result = load(path)
    if not isinstance(result, analysis.Contacts):
        raise InputError(f"{path!r} is a saved fit of a table, not of an alignment.")
    return result


def _write(result: Any, out: str | None, counts: str | None, picture: str | None) -> None:
    if out is not None:
        result.save(out)
    if counts is not None:
        result.save_counts(counts)
    if picture is not None:
        from ...plot import contact_map

        contact_map(result, picture)


def _show(result: Any, scores: dict[str, Any], comparison: Any, as_json: bool, mutant_table: Any = None) -> None:
    """Print the scores of mutations or sequences if there are any, and otherwise those of the pairs of columns."""
    sequence_count = int((result.counts > 0).sum())
    if as_json:
        print_json(_record(result, sequence_count, scores, comparison))
    elif mutant_table is not None:
        print_csv(mutant_table.header_with_score(), mutant_table.rows_with(json_ready(scores["mutants"].tolist())))
    elif scores:
        (series,) = scores.values()
        print_csv([series.index.name, "score"], json_ready(list(series.items())))
    else:
        sys.stdout.write(result.to_text())
        sys.stdout.flush()

    fit = result.fit
    if fit.settings["estimator"] == "sml":
        work = f"sml took {plural(fit.steps, 'step')}"
    else:
        work = f"The objective is {fit.objective:,.1f} after {plural(fit.evaluations, 'evaluation')}"
    notes = [
        f"{plural(sequence_count, 'sequence')} of {len(result.positions):,} columns, with an effective size of "
        f"{result.effective_size:,.1f}. {work} on {fit.device}."
    ]
    if result.focus is None:
        notes.append(f"There is no focus, so mutations are of the consensus, {result.consensus}.")
    notes += result.notes
    if comparison is not None:
        notes += [comparison.in_words(), *comparison.notes]
    print_notes(notes)


def _record(result: Any, sequence_count: int, scores: dict[str, Any], comparison: Any) -> dict[str, Any]:
    record = {name: getattr(result.fit, name) for name in ("status", "objective", "evaluations", "device")}
    record |= {
        "effective_size": result.effective_size,
        "n": sequence_count,
        "alphabet": result.alphabet,
        "focus": result.focus,
        "consensus": result.consensus,
        "positions": result.positions.tolist(),
        "notes": result.notes,
    }
    for kind, series in scores.items():
        record[kind] = [{"name": name, "score": score} for name, score in series.items()]
    if comparison is not None:
        record["check"] = {"correlations": comparison.to_frame().to_dict("index"), "notes": comparison.notes}
    return record | {"scores": result.to_frame().to_dict("records")}
