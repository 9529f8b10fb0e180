"""Codes a multiple sequence alignment as integer states.

A match column is one that the family's sequences share. The other columns are insertions, and are not modelled.
"""

import re
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from ..errors import InputError, listing, plural, unknown
from ..keywords import Keyword, keyword_name
from ..notes import Note, Remedy
from ..runtime.progress import with_progress
from .alignment_formats import read_records

GAP = "-"
ALPHABETS = {"protein": "-ACDEFGHIKLMNPQRSTVWY", "rna": "-ACGU", "dna": "-ACGT"}
_INSERTED = re.compile(r"[a-z.]+")
_DASH = ord("-")
_DOT = ord(".")
# The alphabet is taken to be RNA or DNA if this share of the residues in the first sequences are nucleotides.
_NUCLEIC_SHARE = 0.95
_SAMPLED_SEQUENCES = 1000


@dataclass(frozen=True)
class Alignment:
    """The sequences that a model can use, as states.

    Attributes:
        x: [N, L], each letter's place in `alphabet`.
        names: the N records' names.
        positions: the L columns' numbers: the focus sequence's own, or else their places in the first record.
        focus: the focus sequence's L letters, or None.
        columns: which of the file's `width` match columns the L are.
        kept: for each of the file's records, whether it is among the N.
        whole_focus: all the focus sequence's residues, with those outside the L columns in lower case; or None.
    """

    x: np.ndarray
    names: tuple[str, ...]
    alphabet: str
    positions: np.ndarray
    focus: str | None
    columns: np.ndarray
    width: int
    kept: np.ndarray
    notes: tuple[str, ...]
    whole_focus: str | None = None

    def __repr__(self) -> str:
        return f"<Alignment: {plural(len(self.x), 'sequence')} of {plural(self.x.shape[1], 'column')}>"


@with_progress
def read_alignment(
    source: Any, *, focus: str | None = None, alphabet: str | None = None, other_letters: str = "drop"
) -> Alignment:
    """Read a multiple sequence alignment. Insertions, which are in lower case, are left out.

    Args:
        source: a FASTA, a2m, a3m or Stockholm file, or one with a sequence a line, compressed or not; a list of
            sequences; or a mapping from names.
        focus: a record's name, with or without its `/start-end`. Only the columns where it has a residue are kept, and
            they are numbered as it is.
        alphabet: `protein`, `rna`, `dna`, or the letters themselves. By default it is told from the content.
        other_letters: for letters outside the alphabet, such as X, B and Z: `drop` the sequence, or read each as a
            `gap`.

    >>> alignment = read_alignment(["ACgU", "AC.U"])
    >>> alignment.alphabet, alignment.positions.tolist(), alignment.x.tolist()
    ('-ACGU', [1, 2, 4], [[1, 2, 4], [1, 2, 4]])
    """
    if other_letters not in ("drop", "gap"):
        raise unknown("rule for other letters called", other_letters, ["drop", "gap"])
    notes: list[str] = []
    names, texts = read_records(source)
    letters, is_match = match_columns(names, texts, notes)
    width = letters.shape[1]
    row = 0 if focus is None else _find_record(names, focus)
    if is_match is None:
        is_match = np.array([not _INSERTED.match(letter) for letter in texts[row]])
    if focus is None:
        columns = np.arange(width)
        positions = np.flatnonzero(is_match) + 1
        whole_focus = None
    else:
        columns = np.flatnonzero(letters[row] != _DASH)
        positions = _residue_numbers(names[row], texts[row])[is_match][columns]
        whole_focus = _cased_residues(texts[row], is_match)
    if len(columns) < 2:
        raise InputError(f"The alignment has {plural(len(columns), 'column')} to model, and needs at least two.")

    letters = letters[:, columns]
    alphabet = _resolved_alphabet(letters, alphabet, notes)
    x = states(letters, alphabet)
    kept = _treat_other_letters(x, letters, alphabet, other_letters, notes)
    return Alignment(
        x=x[kept],
        names=tuple(compress(names, kept)),
        alphabet=alphabet,
        positions=positions,
        focus=None if focus is None else letters[row].tobytes().decode(),
        columns=columns,
        width=width,
        kept=kept,
        notes=tuple(notes),
        whole_focus=whole_focus,
    )


def _residue_numbers(name: str, text: str) -> np.ndarray:
    """The number of the residue at each place of a record, counted from the `/start-end` in its name, or else from 1.

    On the minus strand, where the end is before the start, the numbers count down.
    """
    characters = np.frombuffer(text.encode(), np.uint8)
    residues_before = np.cumsum((characters != _DASH) & (characters != _DOT)) - 1
    span = re.search(r"/(\d{1,9})-(\d{1,9})$", name)
    if span is None:
        return 1 + residues_before
    start, end = map(int, span.groups())
    return start - residues_before if end < start else start + residues_before


def _cased_residues(text: str, is_match: np.ndarray) -> str:
    """A record's residues without its gaps: in capitals in the match columns, and in lower case elsewhere."""
    cased = (letter.upper() if matches else letter.lower() for letter, matches in zip(text, is_match, strict=True))
    return "".join(letter for letter in cased if letter not in "-.")


def match_columns(names: list[str], texts: list[str], notes: list[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """The capitals and dashes of the W match columns, [N, W], as bytes, and a mask of those columns in a record.

    The mask is None if the records have their match columns at different places, as in a3m.
    """
    characters = _byte_matrix(texts)
    if characters is not None:  # In a2m, insertions fill columns of their own.
        is_inserted = (characters == _DOT) | ((characters >= ord("a")) & (characters <= ord("z")))
        is_unaligned = is_inserted | (characters == _DASH)
        is_match = ~(is_unaligned.all(axis=0) & is_inserted.any(axis=0))
        is_all_lower_case = is_unaligned.all() and is_inserted.any()
        if is_match.any() and not is_inserted[:, is_match].any() and not is_all_lower_case:
            return characters[:, is_match], is_match
    if characters is None or not (characters == _DOT).any():  # In a3m, the records line up without their insertions.
        stripped = [_INSERTED.sub("", text) for text in texts]
        matches = _byte_matrix(stripped)
        if matches is not None and (matches != _DASH).any():
            return matches, None
    if characters is None:
        raise _ragged_error(names, np.array([len(text) for text in stripped]))
    notes.append(
        "Dots and lower-case letters do not fill columns of their own, so they were read as gaps and residues."
    )
    capitals = np.frombuffer(characters.tobytes().upper().replace(b".", b"-"), np.uint8)
    return capitals.reshape(characters.shape), np.ones(characters.shape[1], bool)


def _ragged_error(names: list[str], lengths: np.ndarray) -> InputError:
    is_first_usual = 2 * np.count_nonzero(lengths == lengths[0]) >= len(lengths)
    usual = lengths[0] if is_first_usual else np.bincount(lengths).argmax()
    odd = int(np.argmax(lengths != usual))
    return InputError(
        f"The alignment is ragged: record {odd + 1}, {names[odd]!r}, has {lengths[odd]:,} columns besides its "
        f"lower-case insertions, where others have {usual:,}. Align the sequences, or remove that one."
    )


def _byte_matrix(texts: list[str]) -> np.ndarray | None:
    """The texts as the rows of a matrix of bytes, or None if they differ in length."""
    if len(set(map(len, texts))) != 1:
        return None
    return np.frombuffer("".join(texts).encode(), np.uint8).reshape(len(texts), len(texts[0]))


def _find_record(names: list[str], focus: str) -> int:
    """The number of the record with this name, given with or without its `/start-end`."""
    for spellings in (names, [name.rpartition("/")[0] for name in names]):
        if focus in spellings:
            return spellings.index(focus)
    raise unknown("record", focus, names)


def _guess_alphabet(letters: np.ndarray, notes: list[str]) -> str:
    sample = letters[:_SAMPLED_SEQUENCES]
    tally = np.bincount(sample.ravel(), minlength=128)
    if tally[list(b"ACGTUN")].sum() < _NUCLEIC_SHARE * (sample != _DASH).sum():
        return "protein"
    name = "dna" if tally[ord("T")] > tally[ord("U")] else "rna"
    remedy = Remedy("If they are not, give {}.", Keyword("alphabet"))
    notes.append(Note(f"The letters were read as {name.upper()}.", remedy))
    return name


def _resolved_alphabet(letters: np.ndarray, given: Any, notes: list[str]) -> str:
    """The letters of the alphabet that was given or guessed. The gap comes first, if it or the alignment has one."""
    if given is None:
        given = _guess_alphabet(letters, notes)
    alphabet = ALPHABETS.get(str(given).lower(), str(given).upper()).replace(".", GAP)  # plmc's gap may be a dot.
    if not re.fullmatch(r"[!-~]{2,64}", alphabet) or len(set(alphabet)) < len(alphabet):
        raise InputError(
            f"{keyword_name('alphabet')} must be protein, rna, dna, or 2 to 64 different letters; got {given!r}."
        )
    has_gap = GAP in alphabet or (letters == _DASH).any()
    return GAP + alphabet.replace(GAP, "") if has_gap else alphabet


def states(letters: np.ndarray, alphabet: str) -> np.ndarray:
    """Each letter's place in the alphabet, or −1. In nucleic acids, T and U are the same."""
    state_of = np.full(256, -1, np.int8)
    state_of[list(alphabet.encode())] = range(len(alphabet))
    if alphabet in (ALPHABETS["rna"], ALPHABETS["dna"]):
        state_of[list(b"TU")] = len(alphabet) - 1
    return state_of[letters]


def _treat_other_letters(x: np.ndarray, letters: np.ndarray, alphabet: str, rule: str, notes: list[str]) -> np.ndarray:
    """A mask of the sequences to keep. Under the rule `gap` all are kept, and their other letters become gaps in x."""
    kept: Any = (x >= 0).all(axis=1)
    if kept.all():
        return kept
    tally = zip(*np.unique(letters[x < 0], return_counts=True), strict=True)
    others = f"letters outside the alphabet {alphabet}: {listing(f'{chr(code)} ({n:,})' for code, n in tally)}"
    if rule == "gap" and GAP in alphabet:
        notes.append(f"In {plural(np.sum(~kept), 'sequence')}, read as gaps the {others}.")
        x[x < 0] = 0
        return np.ones(len(x), bool)
    remedy = Remedy("To read them as gaps, give {}.", Keyword("other_letters", "gap"))
    if not kept.any():
        raise InputError(f"Every sequence has {others}. Check {Keyword('alphabet')}. {remedy}")
    notes.append(Note(f"Dropped {np.sum(~kept):,} of {plural(len(x), 'sequence')} for {others}.", remedy))
    return kept
