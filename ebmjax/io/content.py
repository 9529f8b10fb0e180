"""Reads a file's bytes, decompressing them if need be, and decodes them as text."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import chardet

from ..errors import InputError
from ..keywords import Keyword
from ..limits import limits

NPY_SIGNATURE = b"\x93NUMPY"

_BLOCK_BYTES = 2**24
_DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
# Formats, by the bytes with which their files start.
_DECOMPRESSORS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_UNREADABLE_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook",
    b"%PDF": "a PDF",
    b"MATLAB ": "a MATLAB file",
}
_ENCODINGS = [
    "ascii",
    "utf-8",
    "utf-8-sig",
    "cp1252",
    *(f"utf-{bits}{end}" for bits in (16, 32) for end in ("", "-le", "-be")),
]


def read_text(source: Any) -> str:
    """The text of a file, which is given as `read_bytes` takes it."""
    return decode(read_bytes(source), [])


def decode(content: bytes, notes: list[str]) -> str:
    """The bytes as text, without the padding that some programs end a file with."""
    # chardet names no encoding for ASCII with control characters, such as the null bytes that MMseqs2 writes.
    encoding = (
        chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=limits().file_bytes)["encoding"] or "utf-8"
    )
    if encoding == "Windows-1252":
        notes.append("The file is not UTF-8, so it was read as Windows-1252 (Latin-1).")
    return content.decode(encoding, "backslashreplace").rstrip("\0\x1a")


def read_bytes(source: Any) -> bytes:
    """The decompressed bytes of an open file, of a path, or of standard input for `-`."""
    try:
        if hasattr(source, "read"):
            content = source.read(limits().file_bytes + 1)
        elif source == "-":
            content = sys.stdin.buffer.read(limits().file_bytes + 1)
        else:
            path = Path(source).expanduser()
            check_size(path.stat().st_size)
            content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {str(source)[:200]!r}: {error.strerror or error}. Check the path.") from None
    content = content.encode() if isinstance(content, str) else content
    for magic, opener in _DECOMPRESSORS.items():
        if re.match(magic, content):
            try:
                content = b"".join(_blocks(opener(io.BytesIO(content))))
            except _DECOMPRESSION_ERRORS as error:
                raise InputError(f"The compressed file is damaged or cut short ({error}). Copy it again.") from None
    check_size(len(content))
    for magic, kind in _UNREADABLE_FORMATS.items():
        if content.startswith(magic) and b"\0" in content:
            raise InputError(f"This is {kind}. Save it as CSV or xlsx, or in Python pass a DataFrame.")
    return content


def _blocks(file: Any) -> Iterator[bytes]:
    """The file's bytes in blocks, so that one that decompresses to a huge size is refused before it fills memory."""
    size = 0
    while block := file.read(_BLOCK_BYTES):
        size += len(block)
        check_size(size)
        yield block


def check_size(size: int) -> None:
    """Refuse to read more than `Limits.file_bytes` bytes into memory."""
    if size > limits().file_bytes:
        raise InputError(
            "The file holds over 2 GiB, which is the limit. To fit a longer table, give it as a CSV or npy file, and "
            f"use {Keyword.call('stream')}."
        )


@contextmanager
def open_unpacked(path: str) -> Iterator[Any]:
    """The file, open for reading its bytes in order. If it is compressed, they are decompressed as they are read."""
    try:
        with open(path, "rb") as file:
            head = file.peek(10)
            yield next((opener(file) for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), file)
    except _DECOMPRESSION_ERRORS as error:
        raise InputError(f"Cannot read {path!r}: {error}. Check the file.") from None
