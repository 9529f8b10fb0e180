"""Figures that need no screen, show users' text as it is, and are saved whole or not at all."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.container import PathLike, atomic_writer, check_writable
from ..errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = ("png", "pdf", "svg")


def check_path(path: PathLike) -> str:
    """The format of a figure's file, which must be writable."""
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise InputError(f"A figure's file must end in .png, .pdf or .svg; got {str(path)!r}.")
    check_writable(path)
    return kind


@contextmanager
def canvas(width: float, height: float, path: PathLike | None) -> Iterator["Figure"]:
    import matplotlib
    from matplotlib.figure import Figure

    kind = path and check_path(path)
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        if path is not None:
            with atomic_writer(path) as file, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")
                figure.savefig(file, format=str(kind), dpi=150)
