"""`contacts`: a Potts model of a sequence family, and what it says about the family's structure."""

import math
import os
from typing import Any

import numpy as np

from ...api import SML, fit
from ...data.columns import Column, Sheet
from ...errors import InputError, plural, unknown
from ...fitting.plan import check_fit_size
from ...io.alignments import GAP, Alignment, read_alignment
from ...io.container import PathLike
from ...io.content import read_text
from ...models import Potts
from ...notes import Topic, not_about
from ...pandas_labels import without_labels
from ...runtime.host import Seed, on_host
from ...runtime.precision import working_dtype
from ...runtime.progress import Progress
from ...sampling.query import check_counts
from .result import Contacts
from .sequence_weights import identity_weights

_USUAL_FOR_ALIGNMENTS = (Topic.RIDGE, Topic.PARTIAL_ROWS, Topic.FEW_DATA, Topic.SERIAL_DEPENDENCE, Topic.DROPPED_ROWS)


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

    It minimises −Σ_s w_s Σ_i log P(x_i | rest) + l2_fields·‖h‖² + l2·Σ_{i<j}‖e_ij‖², over whole tables. For a model
    to draw new sequences from, fit it by `sml`.

    Args:
        alignment, focus, alphabet, other_letters: as for `read_alignment`, whose result it also takes.
        gaps: a gap is one more `state`; or with `ignore`, neither a target nor a predictor.
        identity: w_s is one over the number of sequences that match s in at least this share of the columns.
        counts: the w_s themselves, one for each record: numbers, or a file with one a line.
        l2, l2_fields: plmc's λ_e and λ_h. By default `l2` is 0.2·(L − 1), or 0.1 for `sml`.
        tol: by default 0.005·√(L·Σw), which leaves the objective within about 1e-4 of its least. For `sml`, see `SML`.
        max_steps, dtype, devices, checkpoint, progress, seed: as for `fit`. By default `sml` works in float32.
        estimator: `pl`, or `sml`, or an `SML` with other settings.
        held_out: a random share of the sequences to leave out of the fit, for `Contacts.check`.

    >>> import ebmjax as ebm
    >>> result = ebm.contacts(["AAAAA", "AAAAA", "CCCCC"])
    >>> result.counts.tolist(), result.scores.shape
    ([0.5, 0.5, 1.0], (5, 5))
    """
    if gaps not in ("state", "ignore"):
        raise unknown("way to treat gaps called", gaps, ["state", "ignore"])
    is_sml = isinstance(estimator, SML) or estimator == "sml"
    if not is_sml and estimator != "pl":
        raise unknown("estimator for an alignment called", estimator, ["pl", "sml"])
    if is_sml and gaps == "ignore":
        raise InputError("sml draws whole sequences, so a gap must be a state. Leave out --gaps (gaps=), or use pl.")
    if not (isinstance(held_out, int | float | np.number) and 0 <= held_out <= 0.5):
        raise InputError(f"held_out is a share of the sequences, from 0 to 0.5; got {held_out!r}.")
    check_counts(seed=seed)
    dtype = np.float32 if is_sml and dtype is None else dtype
    if not isinstance(alignment, Alignment):
        alignment = read_alignment(alignment, focus=focus, alphabet=alphabet, other_letters=other_letters)
    elif focus or alphabet:
        raise InputError("This alignment is read already. Give focus and alphabet to read_alignment.")
    skipped = int(gaps == "ignore" and GAP in alignment.alphabet)
    letters, (n, d) = alignment.alphabet[skipped:], alignment.x.shape
    l2 = (0.1 if is_sml else 0.2 * (d - 1)) if l2 is None else l2
    for name, value, most in [("l2", l2, math.inf), ("l2_fields", l2_fields, math.inf), ("identity", identity, 1)]:
        if not (isinstance(value, int | float | np.number) and 0 < value <= most and math.isfinite(value)):
            raise InputError(f"{name} must be a number above 0{', and at most 1' * (most == 1)}; got {value!r}.")
    if n < 2 or len(letters) < 2:
        raise InputError(f"The alignment has {plural(n, 'usable sequence')}. It needs two or more, and two letters.")
    check_fit_size(d * len(letters) + math.comb(d, 2) * len(letters) ** 2, working_dtype(dtype))
    if counts is None:
        with Progress(progress) as display:
            weights = identity_weights(alignment.x, identity, display)
    else:
        weights = _given_counts(without_labels(counts, "counts"), alignment.kept)
    is_held = np.random.default_rng(seed).permutation(n) < int(held_out * n)
    held_weights, weights = weights * is_held, weights * ~is_held
    by_lbfgs = {"optimizer": "lbfgs", "tol": 0.005 * math.sqrt(d * weights.sum()) if tol is None else tol}
    solving: dict[str, Any] = {"tol": tol} if is_sml else by_lbfgs
    names = list(map(str, alignment.positions))
    columns = (Column(name, tuple(letters), x - skipped, True) for name, x in zip(names, alignment.x.T, strict=True))
    result = fit(
        Potts(dict.fromkeys(names, len(letters)), gauge="full"),
        Sheet(tuple(columns), lambda i: f"record {alignment.names[i]!r}"),
        estimator,
        counts=weights,
        missing="ignore" if skipped else "drop",
        l2={"fields": l2_fields, "couplings": l2},
        covariance=False,
        max_steps=max_steps,
        dtype=dtype,
        devices=devices,
        checkpoint=checkpoint,
        progress=progress,
        seed=seed,
        **solving,
    )
    notes = [*alignment.notes, *not_about(result.notes, *_USUAL_FOR_ALIGNMENTS)]
    if weights.sum() < d:
        notes.append(
            f"There are {weights.sum() / d:.2g} effective sequences a column. Under 1, few top pairs are contacts."
        )
    by_record = np.zeros((2, len(alignment.kept)))
    by_record[:, alignment.kept] = weights, held_weights
    tally = np.stack([np.bincount(states, weights, len(alignment.alphabet)) for states in alignment.x.T], axis=1)
    tally[0] *= GAP not in alignment.alphabet
    return Contacts(
        fit=result,
        counts=by_record[0],
        held_out=by_record[1],
        positions=alignment.positions,
        focus=alignment.focus,
        consensus="".join(alignment.alphabet[a] for a in tally.argmax(axis=0)),
        alphabet=alignment.alphabet,
        notes=tuple(notes),
        _columns=alignment.columns,
        _width=alignment.width,
        _whole_focus=alignment.whole_focus,
    )


def _given_counts(counts: Any, kept: np.ndarray) -> np.ndarray:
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
