"""`contacts`: a Potts model of a sequence family, and what it says about the family's structure."""

import math
import os
from numbers import Real
from typing import Any

import numpy as np

from ...api import SML, fit
from ...data.columns import Column, Sheet
from ...engine.sizes import check_fit_size
from ...errors import InputError, plural, unknown
from ...fitting import Fit
from ...fitting.plan import least_float32_tol
from ...io.alignments import GAP, Alignment, read_alignment
from ...io.content import read_text
from ...io.writing import PathLike
from ...keywords import Keyword, keyword_name
from ...limits import limits
from ...models import Potts
from ...notes import Topic, not_about
from ...pandas_labels import without_labels
from ...runtime.host import Seed, on_host
from ...runtime.precision import working_dtype
from ...runtime.progress import Progress
from ...sampling.query import check_counts
from .result import Contacts
from .sequence_weights import identity_weights

# Nearly every alignment would get notes on these topics, so they say nothing and are left out.
_USUAL_FOR_ALIGNMENTS = (Topic.RIDGE, Topic.PARTIAL_ROWS, Topic.FEW_DATA, Topic.SERIAL_DEPENDENCE, Topic.DROPPED_ROWS)
# A `tol` gets float32 by default if it is at least this many times the least that float32 can reach.
_TOL_MARGIN = 3
# The default `tol` grows with the effective size, up to this one. A rare letter's field is no better known in a deeper
# alignment, and a looser fit would leave it far off.
_DEEPEST = 1500


@on_host()
def contacts(
    alignment: Any,
    *,
    focus: str | None = None,
    alphabet: str | None = None,
    other_letters: str = "drop",
    gaps: str = "state",
    identity: float = 0.8,
    counts: Any = None,
    l2: float | None = None,
    l2_fields: float = 0.01,
    tol: float | None = None,
    max_steps: int | None = None,
    dtype: Any = None,
    devices: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    estimator: str | SML = "pl",
    held_out: float = 0.0,
    seed: Seed = 0,
) -> Contacts:
    """Fit a Potts model to an alignment by pseudolikelihood, as plmc does, and score each pair of columns.

    It minimises −Σ_s w_s Σ_i log P(x_i | rest) + l2_fields·‖h‖² + l2·Σ_{i<j}‖e_ij‖², over whole tables of couplings.
    For a model to draw new sequences from, fit it by `sml`.

    Args:
        alignment, focus, alphabet, other_letters: as for `read_alignment`, whose result it also takes.
        gaps: with `state`, a gap is one more letter. With `ignore`, it is neither predicted nor a predictor.
        identity: w_s is one over the number of sequences that match s in at least this share of the columns.
        counts: the w_s themselves, one for each record: numbers, or a file with one a line.
        l2, l2_fields: plmc's λ_e and λ_h. By default `l2` is 0.2·(L − 1), or 0.1 for `sml`.
        tol: by default 0.005·√(L·min(Σw, 1500)), or for a long protein what float32 can reach. That usually
            leaves the objective within 1e-4 of its minimum. For `sml`, see `SML`.
        max_steps, dtype, devices, checkpoint, progress, seed: as for `fit`. The default `dtype` is float32, unless
            `tol` needs float64.
        estimator: `pl`, or `sml`, or an `SML` with other settings.
        held_out: a random share of the sequences to leave out of the fit, for `Contacts.check`.

    >>> import ebmjax as ebm
    >>> result = ebm.contacts(["AAAAA", "AAAAA", "CCCCC"])
    >>> result.counts.tolist(), result.scores.shape
    ([0.5, 0.5, 1.0], (5, 5))
    """
    is_sml = isinstance(estimator, SML) or estimator == "sml"
    _check_choices(estimator, is_sml, gaps, held_out)
    check_counts(seed=seed)
    if not isinstance(alignment, Alignment):
        alignment = read_alignment(alignment, focus=focus, alphabet=alphabet, other_letters=other_letters)
    elif focus or alphabet:
        raise InputError("This alignment is read already. Give focus and alphabet to read_alignment.")
    ignores_gaps = gaps == "ignore" and GAP in alignment.alphabet
    sequences, length = alignment.x.shape
    states = len(alignment.alphabet) - int(ignores_gaps)
    if l2 is None:
        l2 = 0.1 if is_sml else 0.2 * (length - 1)
    _check_positive("l2", l2)
    _check_positive("l2_fields", l2_fields)
    _check_positive("identity", identity, at_most=1)
    if sequences < 2 or states < 2:
        raise InputError(
            f"The alignment has {plural(sequences, 'usable sequence')}. It needs two or more, and two letters."
        )
    size = length * states + math.comb(length, 2) * states**2
    check_fit_size(size, working_dtype(np.float32 if dtype is None else dtype), length, is_lean=not is_sml)

    all_weights = _sequence_weights(alignment, counts, identity, progress)
    is_held_out = np.random.default_rng(seed).permutation(sequences) < int(held_out * sequences)
    weights = np.where(is_held_out, 0, all_weights)
    least_in_float32 = _TOL_MARGIN * least_float32_tol(weights.sum(), size)
    if tol is None and not is_sml:
        tol = 0.005 * math.sqrt(length * min(weights.sum(), _DEEPEST))
        if size >= limits().packed_history_parameters:  # A long protein has no memory to spare for float64.
            tol = max(tol, least_in_float32)
    needs_float64 = not is_sml and isinstance(tol, Real) and tol < least_in_float32
    if dtype is None and not needs_float64:
        dtype = np.float32
    potts_fit = fit(
        Potts(dict.fromkeys(map(str, alignment.positions), states), gauge="full"),
        _as_sheet(alignment, ignores_gaps),
        estimator,
        counts=weights,
        missing="ignore" if ignores_gaps else "drop",
        l2={"fields": l2_fields, "couplings": l2},
        covariance=False,
        optimizer=None if is_sml else "lbfgs",
        tol=tol,
        max_steps=max_steps,
        dtype=dtype,
        devices=devices,
        checkpoint=checkpoint,
        progress=progress,
        seed=seed,
    )
    return _result(potts_fit, alignment, weights, all_weights - weights)


def _check_choices(estimator: str | SML, is_sml: bool, gaps: str, held_out: float) -> None:
    if gaps not in ("state", "ignore"):
        raise unknown("way to treat gaps called", gaps, ["state", "ignore"])
    if not is_sml and estimator != "pl":
        raise unknown("estimator for an alignment called", estimator, ["pl", "sml"])
    if is_sml and gaps == "ignore":
        raise InputError(
            f"sml draws whole sequences, so a gap must be a state. Leave out {Keyword('gaps', 'ignore')}, or use pl."
        )
    if not (isinstance(held_out, int | float | np.number) and 0 <= held_out <= 0.5):
        raise InputError(f"{keyword_name('held_out')} is a share of the sequences, from 0 to 0.5; got {held_out!r}.")


def _check_positive(name: str, value: Any, at_most: float = math.inf) -> None:
    if not (isinstance(value, int | float | np.number) and 0 < value <= at_most and math.isfinite(value)):
        upper_limit = f", and at most {at_most}" if math.isfinite(at_most) else ""
        raise InputError(f"{name} must be a number above 0{upper_limit}; got {value!r}.")


def _sequence_weights(alignment: Alignment, counts: Any, identity: float, progress: bool | None) -> np.ndarray:
    """The weight of each usable sequence: from the user's `counts` if they are given, or else from `identity`."""
    if counts is None:
        with Progress(progress) as display:
            return identity_weights(alignment.x, identity, display)
    counts = without_labels(counts, "counts")
    kept = alignment.kept
    try:
        values = np.array(read_text(counts).split() if isinstance(counts, str | os.PathLike) else counts, float)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"The sequences' weights must be numbers, one for each record ({error}).") from None
    if values.shape != kept.shape or not np.all(np.isfinite(values) & (values >= 0)) or not values[kept].any():
        raise InputError(
            f"The alignment has {len(kept):,} records, and each needs a weight of at least 0; got {values.size:,} "
            "numbers."
        )
    return values[kept]


def _as_sheet(alignment: Alignment, ignores_gaps: bool) -> Sheet:
    """The alignment as a table, with a column for each position. An ignored gap becomes a missing cell."""
    first_state = int(ignores_gaps)  # the gap is the alphabet's first letter
    letters = tuple(alignment.alphabet[first_state:])
    columns = tuple(
        Column(str(position), letters, x - first_state, True)
        for position, x in zip(alignment.positions, alignment.x.T, strict=True)
    )
    return Sheet(columns, lambda i: f"record {alignment.names[i]!r}")


def _consensus(alignment: Alignment, weights: np.ndarray) -> str:
    """The commonest residue of each column. A gap is not a residue."""
    tally = np.stack([np.bincount(states, weights, len(alignment.alphabet)) for states in alignment.x.T], axis=1)
    if GAP in alignment.alphabet:
        tally[0] = 0
    return "".join(alignment.alphabet[state] for state in tally.argmax(axis=0))


def _result(potts_fit: Fit, alignment: Alignment, weights: np.ndarray, held_out_weights: np.ndarray) -> Contacts:
    """The fit, with all that is needed of its alignment to score and check sequences later."""
    notes = [*alignment.notes, *not_about(potts_fit.notes, *_USUAL_FOR_ALIGNMENTS)]
    depth = weights.sum() / alignment.x.shape[1]
    if depth < 1:
        notes.append(f"There are {depth:.2g} effective sequences a column. Under 1, few top pairs are contacts.")
    by_record = np.zeros((2, len(alignment.kept)))
    by_record[:, alignment.kept] = [weights, held_out_weights]
    return Contacts(
        fit=potts_fit,
        counts=by_record[0],
        held_out=by_record[1],
        positions=alignment.positions,
        focus=alignment.focus,
        consensus=_consensus(alignment, weights),
        alphabet=alignment.alphabet,
        notes=tuple(notes),
        _columns=alignment.columns,
        _width=alignment.width,
        _whole_focus=alignment.whole_focus,
    )
