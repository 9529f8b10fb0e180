"""Reads the records of an alignment, as text, from FASTA, a2m, a3m, Stockholm or one bare sequence a line."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from .content import read_text

_NOT_A_LETTER = re.compile(r"[^!-+\--=?-Z\\-~]")  # anything but printable ASCII, and also a comma, > or [
_STRUCTURE_ANNOTATION = re.compile(r"(ss|sa)_(dssp|pred|conf)")  # the names under which HH-suite writes these


class Records(NamedTuple):
    """The records' names, and their aligned sequences as they were written."""

    names: list[str]
    texts: list[str]


def read_records(source: Any) -> Records:
    """The records of a file, of a mapping from names to sequences, or of a list of sequences or Biopython records."""
    if isinstance(source, Records):
        return source
    if isinstance(source, str | os.PathLike | io.IOBase):
        pairs = _parse(read_text(source))
    elif isinstance(source, Mapping):
        pairs = list(source.items())
    elif isinstance(source, Iterable):
        pairs = [(getattr(item, "id", number), getattr(item, "seq", item)) for number, item in enumerate(source, 1)]
    else:
        raise InputError(f"An alignment is a file, or a list of sequences; got a {type(source).__name__}.")
    if not pairs:
        raise InputError("The alignment has no sequences.")
    names = [str(name) for name, _ in pairs]
    texts = ["".join(str(text).split()) for _, text in pairs]
    for name, text in zip(names, texts, strict=True):
        if stray := _NOT_A_LETTER.search(text):
            raise InputError(f"The record {name!r} has {stray[0]!r} at place {stray.start() + 1}, which is no letter.")
    if all(text.endswith("*") for text in texts):  # It stands for the stop codon.
        texts = [text[:-1] for text in texts]
    return Records(names, texts)


def _parse(text: str) -> list[tuple[Any, Any]]:
    """The name and the sequence of each record in a file's text."""
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    text = text.lstrip().replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub(r"(?m)^\x00+", "", text)  # MMseqs2 and ColabFold end each block with a null byte.
    if text.startswith("# STOCKHOLM"):
        return _parse_stockholm(text)
    text = re.sub(r"(?m)^[#;].*\n?", "", text).lstrip()
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if all(re.fullmatch(r"[A-Za-z.*-]+", line) for line in lines):  # PSICOV and CCMpred take such bare sequences.
        return list(enumerate(lines, 1))
    if not text.startswith(">"):
        raise InputError(
            f"The file starts with {lines[0][:30]!r}, so it is not FASTA, a2m or a3m (which start with >), "
            "Stockholm (# STOCKHOLM 1.0) nor one bare sequence a line. Convert it to one of those."
        )
    pairs = []
    for title, sequence in SimpleFastaParser(io.StringIO(text)):
        name = next(iter(title.split()), "")
        if not _STRUCTURE_ANNOTATION.fullmatch(name):
            pairs.append((name, sequence))
    return pairs


def _parse_stockholm(text: str) -> list[tuple[Any, Any]]:
    """The records of a Stockholm file, written as in a2m: lower case and dots for insertions, capitals and dashes else.

    A column is an insertion if the RF line says so. Without one, it is if it has a lower-case letter and no capital.
    """
    from Bio import AlignIO

    # Biopython splits only at spaces, and fails on some annotations, of which only RF matters here.
    body = text.partition("\n")[2].replace("\t", " ")
    body = re.sub(r"(?m)^ *#=(?!GC +RF ).*", "", body)
    try:
        alignment = AlignIO.read(io.StringIO("# STOCKHOLM 1.0\n" + body), "stockholm")
        letters = np.array([np.frombuffer(bytes(record.seq), "S1") for record in alignment])
    except Exception as error:  # Biopython's parser raises errors of several kinds.
        raise InputError(f"Cannot read the Stockholm file ({error}). It must hold one whole alignment.") from None
    if not re.search(r"(?m)^//", text):
        raise InputError("The Stockholm file has no closing //, so it was cut short. Copy it again.")
    is_insertion: Any
    if reference_line := alignment.column_annotations.get("reference_annotation"):
        is_insertion = np.array([mark in ".-_~" for mark in reference_line])
    else:
        is_insertion = np.strings.islower(letters).any(axis=0) & ~np.strings.isupper(letters).any(axis=0)
        is_insertion &= ~is_insertion.all()  # A file that is all in lower case has no insertions.
    is_gap = np.isin(letters, [b"-", b".", b"_", b"~"])
    letters = np.where(is_insertion, np.strings.lower(letters), np.strings.upper(letters))
    letters = np.where(is_gap, np.where(is_insertion, b".", b"-"), letters)
    return [(record.id, row.tobytes().decode()) for record, row in zip(alignment, letters, strict=True)]
