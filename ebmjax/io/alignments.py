"""FASTA, a2m, a3m and Stockholm alignments to integer states."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, listing, plural, unknown
from .content import read_text

GAP = "-"
ALPHABETS = {"protein": "-ACDEFGHIKLMNPQRSTVWY", "rna": "-ACGU", "dna": "-ACGT"}
_INSERTED = re.compile(r"[a-z.]+")
_NO_LETTER = re.compile(r"[^!-+\--=?-Z\\-~]")  # anything but printable ASCII, and also a comma, > or [
_DASH, _DOT = b"-."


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
    letters, matched = match_columns(names, texts, notes)
    row = 0 if focus is None else _find(names, focus)
    own = np.frombuffer(texts[row].encode(), np.uint8)
    matched = np.array([not _INSERTED.match(c) for c in texts[row]]) if matched is None else matched
    columns, positions = np.arange(letters.shape[1]), np.flatnonzero(matched) + 1
    whole_focus = None
    if focus is not None:
        columns = np.flatnonzero(letters[row] != _DASH)
        residues_before = np.cumsum((own != _DASH) & (own != _DOT)) - 1
        positions = _numbered_as(names[row], residues_before)[matched][columns]
        cased = (c.upper() if is_match else c.lower() for c, is_match in zip(texts[row], matched, strict=True))
        whole_focus = "".join(letter for letter in cased if letter not in "-.")
    if len(columns) < 2:
        raise InputError(f"The alignment has {plural(len(columns), 'column')} to model, and needs at least two.")
    width, letters = letters.shape[1], letters[:, columns]
    alphabet = _alphabet(letters, alphabet, notes)
    x = states(letters, alphabet)
    kept = _without_others(x, letters, alphabet, other_letters, notes)
    sequence = None if focus is None else letters[row].tobytes().decode()
    kept_names = tuple(compress(names, kept))
    return Alignment(
        x[kept], kept_names, alphabet, positions, sequence, columns, width, kept, tuple(notes), whole_focus
    )


def _numbered_as(name: str, residues_before: np.ndarray) -> np.ndarray:
    """Residues' numbers by the `/start-end` in a record's name. On the minus strand they count down."""
    span = re.search(r"/(\d{1,9})-(\d{1,9})$", name)
    if span is None:
        return 1 + residues_before
    start, end = map(int, span.groups())
    return start - residues_before if end < start else start + residues_before


class Records(NamedTuple):
    names: list[str]
    texts: list[str]


def read_records(source: Any) -> Records:
    """The names and the aligned texts."""
    if isinstance(source, Records):
        return source
    if isinstance(source, str | os.PathLike | io.IOBase):
        pairs = _parsed(read_text(source))
    elif isinstance(source, Mapping):
        pairs = list(source.items())
    elif isinstance(source, Iterable):
        pairs = [(getattr(item, "id", i + 1), getattr(item, "seq", item)) for i, item in enumerate(source)]
    else:
        raise InputError(f"An alignment is a file, or a list of sequences; got a {type(source).__name__}.")
    if not pairs:
        raise InputError("The alignment has no sequences.")
    names, texts = [str(name) for name, _ in pairs], ["".join(str(text).split()) for _, text in pairs]
    for name, text in zip(names, texts, strict=True):
        if found := _NO_LETTER.search(text):
            raise InputError(f"The record {name!r} has {found[0]!r} at place {found.start() + 1}, which is no letter.")
    if all(text.endswith("*") for text in texts):  # a stop codon
        texts = [text[:-1] for text in texts]
    return Records(names, texts)


def _parsed(text: str) -> list[tuple[Any, Any]]:
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    text = text.lstrip().replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub(r"(?m)^\x00+", "", text)  # MMseqs2 and ColabFold end each block with a null byte
    if text.startswith("# STOCKHOLM"):
        return _stockholm(text)
    text = re.sub(r"(?m)^[#;].*\n?", "", text).lstrip()
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if all(re.fullmatch(r"[A-Za-z.*-]+", line) for line in lines):  # as PSICOV and CCMpred take them
        return list(enumerate(lines, 1))
    if not text.startswith(">"):
        raise InputError(
            f"The file starts with {lines[0][:30]!r}, so it is not FASTA, a2m or a3m (which start with >), "
            "Stockholm (# STOCKHOLM 1.0) nor one bare sequence a line. Convert it to one of those."
        )
    pairs = [([*title.split(), ""][0], letters) for title, letters in SimpleFastaParser(io.StringIO(text))]
    # HH-suite writes structure annotations as records.
    return [pair for pair in pairs if not re.fullmatch(r"(ss|sa)_(dssp|pred|conf)", pair[0])]


def _stockholm(text: str) -> list[tuple[Any, Any]]:
    """As a2m. A column is an insertion if the RF line says so, or else if it has a lower-case letter and no capital."""
    from Bio import AlignIO

    # Biopython splits only at spaces, and stumbles on annotations, of which just RF matters here.
    body = text.partition("\n")[2].replace("\t", " ")
    body = re.sub(r"(?m)^ *#=(?!GC +RF ).*", "", body)
    try:
        alignment = AlignIO.read(io.StringIO("# STOCKHOLM 1.0\n" + body), "stockholm")
        letters = np.array([np.frombuffer(bytes(record.seq), "S1") for record in alignment])
    except Exception as error:  # Biopython's parser raises several kinds
        raise InputError(f"Cannot read the Stockholm file ({error}). It must hold one whole alignment.") from None
    if not re.search(r"(?m)^//", text):
        raise InputError("The Stockholm file has no closing //, so it was cut short. Copy it again.")
    marks = alignment.column_annotations.get("reference_annotation")
    inserted = np.strings.islower(letters).any(axis=0) & ~np.strings.isupper(letters).any(axis=0)
    inserted = np.array([mark in ".-_~" for mark in marks]) if marks else inserted & ~inserted.all()
    gaps = np.isin(letters, [b"-", b".", b"_", b"~"])
    letters = np.where(inserted, np.strings.lower(letters), np.strings.upper(letters))
    letters = np.where(gaps, np.where(inserted, b".", b"-"), letters)
    return [(record.id, row.tobytes().decode()) for record, row in zip(alignment, letters, strict=True)]


def match_columns(names: list[str], texts: list[str], notes: list[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """The match columns' capitals and dashes [N, W] as bytes; and their places in a record, if all have the same."""
    raw, bare = _matrix(texts), None
    if raw is not None:
        inserted = (raw == _DOT) | ((raw >= ord("a")) & (raw <= ord("z")))
        unaligned = inserted | (raw == _DASH)
        matched = ~(unaligned.all(axis=0) & inserted.any(axis=0))
        if matched.any() and not inserted[:, matched].any() and not (unaligned.all() and inserted.any()):
            return raw[:, matched], matched
    if raw is None or not (raw == _DOT).any():
        bare = _matrix(stripped := [_INSERTED.sub("", text) for text in texts])
        if bare is not None and (bare != _DASH).any():
            return bare, None
    if raw is None:
        lengths = np.array([len(text) for text in stripped])
        usual = (
            np.bincount(lengths).argmax() if np.count_nonzero(lengths == lengths[0]) * 2 < len(lengths) else lengths[0]
        )
        odd = int(np.argmax(lengths != usual))
        raise InputError(
            f"The alignment is ragged: record {odd + 1}, {names[odd]!r}, has {lengths[odd]:,} columns besides its "
            f"lower-case insertions, where others have {usual:,}. Align the sequences, or remove that one."
        )
    notes.append(
        "Dots and lower-case letters do not fill columns of their own, so they were read as gaps and residues."
    )
    return np.frombuffer(raw.tobytes().upper().replace(b".", b"-"), np.uint8).reshape(raw.shape), np.ones(
        raw.shape[1], bool
    )


def _matrix(texts: list[str]) -> np.ndarray | None:
    same = len(set(map(len, texts))) == 1
    return np.frombuffer("".join(texts).encode(), np.uint8).reshape(len(texts), len(texts[0])) if same else None


def _find(names: list[str], focus: str) -> int:
    for spellings in (names, [name.rpartition("/")[0] for name in names]):
        if focus in spellings:
            return spellings.index(focus)
    raise unknown("record", focus, names)


def _alphabet(letters: np.ndarray, given: Any, notes: list[str]) -> str:
    if given is None:
        tally = dict(zip(map(chr, range(128)), np.bincount(letters[:1000].ravel(), minlength=128), strict=True))
        nucleic = sum(tally[letter] for letter in "ACGTUN") >= 0.95 * (letters[:1000] != _DASH).sum()
        given = "protein" if not nucleic else "dna" if tally["T"] > tally["U"] else "rna"
        notes += [f"The letters were read as {given.upper()}. If they are not, give --alphabet (alphabet=)."] * bool(
            nucleic
        )
    text = ALPHABETS.get(str(given).lower(), str(given).upper()).replace(".", GAP)  # plmc's gap may be a dot
    if not re.fullmatch(r"[!-~]{2,64}", text) or len(set(text)) < len(text):
        raise InputError(f"alphabet must be protein, rna, dna, or 2 to 64 different letters; got {given!r}.")
    return GAP + text.replace(GAP, "") if GAP in text or (letters == _DASH).any() else text


def states(letters: np.ndarray, alphabet: str) -> np.ndarray:
    """Each letter's place in the alphabet, or −1. In nucleic acids, T and U are the same."""
    table = np.full(256, -1, np.int8)
    table[list(alphabet.encode())] = range(len(alphabet))
    if alphabet in (ALPHABETS["rna"], ALPHABETS["dna"]):
        table[list(b"TU")] = 4
    return table[letters]


def _without_others(x: np.ndarray, letters: np.ndarray, alphabet: str, rule: str, notes: list[str]) -> np.ndarray:
    """Which sequences are kept. Under the rule `gap` that is all, and x is changed."""
    kept: Any = (x >= 0).all(axis=1)
    if kept.all():
        return kept
    tally = zip(*np.unique(letters[x < 0], return_counts=True), strict=True)
    others = f"letters outside the alphabet {alphabet}: {listing(f'{chr(code)} ({n:,})' for code, n in tally)}"
    if rule == "gap" and GAP in alphabet:
        notes.append(f"In {plural(np.sum(~kept), 'sequence')}, read as gaps the {others}.")
        x[x < 0] = 0
        return np.ones(len(x), bool)
    remedy = 'To read them as gaps, give --other-letters gap (other_letters="gap").'
    if not kept.any():
        raise InputError(f"Every sequence has {others}. Check --alphabet. {remedy}")
    notes.append(f"Dropped {np.sum(~kept):,} of {plural(len(x), 'sequence')} for {others}. {remedy}")
    return kept
