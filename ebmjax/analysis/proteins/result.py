"""`Contacts`: a fitted family's scores for pairs of columns, for sequences and for mutations, and its draws."""

import re
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from ...api.loading import restore_fit
from ...errors import InputError, collected_warnings, listing, plural, warn
from ...fitting import Fit
from ...fitting.result.fit import fit_contents
from ...fitting.result.prediction import warn_of_missed_means
from ...io.alignment_formats import read_records
from ...io.alignments import GAP, Alignment, match_columns, states
from ...io.container import Container, check_shapes, damage_reported, write_container
from ...io.writing import PathLike, atomic_writer
from ...results.estimates import Result, read_only
from ...runtime.host import on_host
from ...runtime.progress import with_progress
from ...sampling import sample
from ...sampling.query import check_counts
from .family_check import FamilyCheck, check_family
from .mutations import parse_mutation
from .variant_scores import changes_in_log_probability

if TYPE_CHECKING:
    import pandas as pd

_SWEEPS = 1000
_MOST_CHAINS = 2**14
_IGNORED_GAP = -1  # in place of a state
_UNKNOWN_LETTER = -2
# The attributes that a saved file holds as arrays, and in its metadata.
_ARRAYS = ("counts", "held_out", "positions", "_columns")
_TEXTS = ("focus", "consensus", "alphabet", "_width", "_whole_focus")


class Contacts(Result):
    """A Potts model of L columns of an alignment.

    Attributes:
        fit: the `Fit`, with its `objective`, `evaluations` and `params`. Its parameters are named like `12=A:40=L`.
        scores: [L, L], F_ij − F̄_i·F̄_j/F̄, where F is the Frobenius norm of a pair's couplings.
        positions: [L], the columns' numbers.
        focus, consensus: the focus sequence's L letters or None, and each column's commonest residue.
        counts: each record's weight, and 0 for one that was dropped. Their sum is the `effective_size`.
        held_out: the weight of each record that was held out of the fit, and 0 for the others.
        alphabet: the letters, in the order of their states.
        status, converged, notes: as for a `Fit`.
    """

    fit: Fit
    counts: np.ndarray
    held_out: np.ndarray
    positions: np.ndarray
    focus: str | None
    consensus: str
    alphabet: str
    notes: tuple[str, ...]
    _columns: np.ndarray  # [L], which of the alignment's match columns were modelled
    _width: int  # the number of its match columns
    _whole_focus: str | None  # the focus without gaps, in lower case where it was not modelled

    def __repr__(self) -> str:
        return f"<Contacts: {len(self.positions):,} columns, effective size {self.effective_size:,.1f}: {self.status}>"

    @property
    def status(self) -> str:
        return self.fit.status

    @property
    def converged(self) -> bool:
        return self.fit.converged

    @property
    def effective_size(self) -> float:
        return float(self.counts.sum())

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The fields [L, q] and the couplings [pairs, q, q]."""
        fields, couplings = self.fit.params
        q = self.fit.model.sizes[0]
        return fields.reshape(-1, q), couplings.reshape(-1, q, q)

    @cached_property
    def scores(self) -> np.ndarray:
        d = len(self.positions)
        tables = self._tables[1]
        norms = np.zeros((d, d))
        norms[np.triu_indices(d, 1)] = np.sqrt(np.einsum("eab,eab->e", tables, tables))
        norms += norms.T
        means = norms.sum(axis=1) / (d - 1)
        return read_only((norms - np.outer(means, means) / (means.mean() or 1)) * (1 - np.eye(d)))

    def _pairs(self) -> dict[str, np.ndarray]:
        """The positions, focus letters and score of every pair of columns."""
        i, j = np.triu_indices(len(self.positions), 1)
        letters = np.array(list(self.focus or GAP * len(self.positions)))
        at = self.positions
        return {"i": at[i], "letter_i": letters[i], "j": at[j], "letter_j": letters[j], "score": self.scores[i, j]}

    def to_frame(self, separation: int = 1) -> "pd.DataFrame":
        """A row per pair whose numbers differ by at least `separation`, best first. The usual choice is 6."""
        import pandas as pd

        frame = pd.DataFrame(self._pairs())
        return frame[abs(frame.j - frame.i) >= separation].sort_values("score", ascending=False, ignore_index=True)

    def to_text(self) -> str:
        """The scores in plmc's format: a line `i letter j letter 0 score` for each pair."""
        return "".join(
            f"{i} {a} {j} {b} 0 {score:f}\n" for i, a, j, b, score in zip(*self._pairs().values(), strict=True)
        )

    def save_counts(self, path: PathLike) -> None:
        """Write `counts`, one a line, as `contacts(counts=path)` and plmc read them."""
        with atomic_writer(path) as file:
            np.savetxt(file, self.counts, "%.16e")

    def _states(self, letters: np.ndarray) -> np.ndarray:
        """The model's states, or `_IGNORED_GAP` or `_UNKNOWN_LETTER`, for letters that are given as bytes."""
        x = states(letters, self.alphabet).astype(int)
        return np.where(x < 0, _UNKNOWN_LETTER, x - (len(self.alphabet) - self.fit.model.sizes[0]))

    @cached_property
    def _reference(self) -> np.ndarray:
        """The states of the focus, or else of the consensus. A letter outside the alphabet is ignored like a gap."""
        x = self._states(np.frombuffer((self.focus or self.consensus).encode(), np.uint8))
        return x.clip(_IGNORED_GAP)

    def _read_states(self, sequences: Any) -> np.ndarray:
        """The states [N, L] of the sequences in a file or a list."""
        return self._aligned_states(_names_and_letters(sequences)[1])

    def _aligned_states(self, letters: np.ndarray) -> np.ndarray:
        """The states [N, L] of sequences that are aligned like the fitted ones, or have only the model's columns."""
        if letters.shape[1] not in (self._width, len(self.positions)):
            raise InputError(
                f"The sequences have {letters.shape[1]:,} columns. Align them to the fitted alignment's "
                f"{self._width:,}, or to the model's {len(self.positions):,}."
            )
        return self._states(letters[:, self._columns] if letters.shape[1] == self._width else letters)

    def _states_of_variants(self, letters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states of aligned or whole sequences, and a mask of those that change a residue outside the model."""
        whole_focus = self._whole_focus or ""
        if letters.shape[1] == len(whole_focus):
            is_modelled = np.array([not letter.islower() for letter in whole_focus])
            x = self._states(letters[:, is_modelled])
            # If aligned sequences would be just as long, the reading that is closer to the focus is the one meant.
            is_aligned = len(whole_focus) == self._width and (
                np.sum(self._aligned_states(letters) == self._reference) > np.sum(x == self._reference)
            )
            if not is_aligned:
                is_changed = letters != np.frombuffer(whole_focus.upper().encode(), np.uint8)
                return x, is_changed[:, ~is_modelled].any(axis=1)
        return self._aligned_states(letters), np.zeros(len(letters), bool)

    def _changes_in_log_probability(self, x: np.ndarray, is_unmodelled: np.ndarray, names: list[str]) -> np.ndarray:
        """log P(row) − log P(reference) for each row of states. It is NaN, with a warning, where `is_unmodelled`."""
        changes = changes_in_log_probability(*self._tables, self._reference, x)
        if is_unmodelled.any():
            examples = listing(compress(names, is_unmodelled), 5)
            warn(
                f"The score is NaN for {plural(is_unmodelled.sum(), 'variant')} with a stop, a letter that the model "
                f"lacks, or a change at a position that was not modelled: {examples}."
            )
        return np.where(is_unmodelled | (x == _UNKNOWN_LETTER).any(axis=1), np.nan, changes)

    @property
    def _letters(self) -> str:
        """The letters of the model's states: the alphabet, less the gap if gaps were ignored."""
        return self.alphabet[-self.fit.model.sizes[0] :]

    def _draws(self, n: int, init: Any, options: dict[str, Any]) -> np.ndarray:
        """Draws from the model, as states [n, L]."""
        starts = None if init is None else self._read_states(init)
        if starts is not None and starts.min() < 0:
            raise InputError(f"init has a letter that the model lacks. Its letters are {self._letters}.")
        check_counts(n=n)
        options = {"sweeps": _SWEEPS, "chains": min(n, _MOST_CHAINS), "thin": 50, "tempering": False, **options}
        return sample(self.fit.model, self.fit.params, n, init=starts, **options)

    @on_host()
    def sample(self, n: int = 1000, *, init: Any = None, **options: Any) -> list[str]:
        """New sequences of the model's L columns. By default, each is the end of its own 1,000 Gibbs sweeps.

        The chains start at random, or at the sequences `init`. `options` are those of `ebmjax.sample`.
        """
        x = self._draws(n, init, options)
        warn_of_missed_means(self.fit, x if init is None and options.get("clamp") is None else None)
        return [row.tobytes().decode() for row in np.frombuffer(self._letters.encode(), np.uint8)[x]]

    @on_host()
    def check(self, alignment: Any, draws: Any = 5000, **options: Any) -> FamilyCheck:
        """Compare draws from the model with the fitted `alignment`. A result does not keep that, so give it again.

        `draws` is how many to make, with the `options` of `sample`, or the sequences themselves.
        """
        if self._letters != self.alphabet:
            raise InputError("This fit ignored gaps, so its draws have none. For a check, fit with gaps as a state.")
        x = alignment.x if isinstance(alignment, Alignment) else self._read_states(alignment)
        is_read = alignment.kept if isinstance(alignment, Alignment) else np.ones(len(x), bool)
        if len(is_read) != len(self.counts) or x.shape[1] != len(self.positions):
            raise InputError(
                f"The fitted alignment had {len(self.counts):,} records and {len(self.positions):,} columns, and this "
                f"one has {len(is_read):,} and {x.shape[1]:,}. Give the same one."
            )
        with collected_warnings() as notes:
            if isinstance(draws, int | np.integer):
                drawn = self._draws(int(draws), None, options)
            else:
                drawn = self._read_states(draws)
        if drawn.min() < 0:
            raise InputError(f"A draw has a letter that the model lacks. Its letters are {self._letters}.")
        x = x.clip(0)  # the fit read letters outside the alphabet as gaps
        return check_family(x, self.counts[is_read], self.held_out[is_read], drawn, len(self.alphabet), notes)

    @with_progress
    def score_sequences(self, sequences: Any) -> "pd.Series":
        """log P(sequence) − log P(the focus, or else the consensus), by name.

        The sequences are a file or a list. They are aligned like the fitted ones, or have just the model's L columns,
        or are whole variants of the focus. One with a letter outside the alphabet scores NaN. So, with a warning, does
        a whole variant that changes a residue that was not modelled.
        """
        import pandas as pd

        names, letters = _names_and_letters(sequences)
        scores = self._changes_in_log_probability(*self._states_of_variants(letters), names)
        return pd.Series(scores, pd.Index(names, name="name"), name="score")

    @with_progress
    def score_mutations(self, mutations: Any = None) -> "pd.Series":
        """The change in log P from the focus, or else the consensus, for mutations such as `A12G` or `A12G:L40V`.

        By default, every change of one residue. A negative score means that the family disfavours it. `WT` scores 0. A
        stop, or a change at a position that was not modelled, scores NaN with a warning.
        """
        import pandas as pd

        reference = dict(zip(self.positions.tolist(), self.focus or self.consensus, strict=True))
        column_at = {position: column for column, position in enumerate(reference)}
        if mutations is None:
            residues = self.alphabet.replace(GAP, "")
            mutations = [f"{old}{at}{new}" for at, old in reference.items() for new in residues if new != old]
        mutations = [mutations] if isinstance(mutations, str) else list(map(str, mutations))
        state_of = self._states(np.arange(128))
        x = np.tile(self._reference.astype(np.int16), (len(mutations), 1))
        is_unmodelled = np.zeros(len(mutations), bool)
        for row, mutation in enumerate(mutations):
            changes = parse_mutation(mutation, reference, "focus" if self.focus else "consensus")
            for position, letter in changes.items():
                if position in column_at and state_of[ord(letter)] >= 0:
                    x[row, column_at[position]] = state_of[ord(letter)]
                else:
                    is_unmodelled[row] = True
        scores = self._changes_in_log_probability(x, is_unmodelled, mutations)
        return pd.Series(scores, pd.Index(mutations, name="mutation"), name="score")

    def save(self, path: PathLike) -> None:
        """Write one file that `ebmjax.load` opens. It holds no covariance."""
        meta, arrays = fit_contents(self.fit, False)
        meta["contacts"] = {"notes": self.notes, **{name.lstrip("_"): getattr(self, name) for name in _TEXTS}}
        write_container(path, "contacts", meta, arrays | {name.lstrip("_"): getattr(self, name) for name in _ARRAYS})


def _names_and_letters(sequences: Any) -> tuple[list[str], np.ndarray]:
    """The records' names, and the letters of their match columns as bytes."""
    is_one_sequence = isinstance(sequences, str) and re.fullmatch(r"[A-Z*-]+", sequences)
    names, texts = read_records([sequences] if is_one_sequence else sequences)
    return names, match_columns(names, texts, [])[0]


def restore_contacts(saved: Container) -> Contacts:
    """The result that `Contacts.save` wrote."""
    with damage_reported(saved.path):
        entries = saved.meta["contacts"] | saved.arrays
        fields = {name: entries[name.lstrip("_")] for name in (*_ARRAYS, *_TEXTS)}
        result = Contacts(fit=restore_fit(saved, None, None), notes=tuple(map(str, entries["notes"])), **fields)
        length = len(result.fit.coding)
        check_shapes([result.positions, result._columns, result._reference], (length,), "iu")
        check_shapes([result.counts, result.held_out], (result.counts.size,))
        if len(result.consensus) != length or not 0 <= result._columns.min() <= result._columns.max() < result._width:
            raise ValueError("its columns do not fit its model")
        if result._whole_focus is not None and sum(not c.islower() for c in result._whole_focus) != length:
            raise ValueError("its focus does not fit its model")
        return result
