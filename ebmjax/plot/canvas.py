"""Figures that need no screen, show users' text as it is, and are saved whole or not at all."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

from ..errors import printable
from ..io.container import FIGURE_FORMATS, PathLike, atomic_writer, check_writable, file_format

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POSITIVE, NEGATIVE, NEUTRAL = "#2166ac", "#c7372f", "#555555"

# Paul Tol's light scheme, which readers with any common color blindness can tell apart.
_LIGHT = ("#77aadd", "#ee8866", "#eedd88", "#ffaabb", "#44bb99", "#99ddff", "#bbcc33", "#aaaa00", "#dddddd")
_BARE: dict[str, Any] = {
    "png": None,
    "pdf": {"CreationDate": None},
    "svg": dict.fromkeys(["Date", "Creator", "Format", "Type"]),
}
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}
# Matplotlib's settings are the whole process's, so two threads that overlapped in ours could leave them changed.
_styling = threading.RLock()


def label(text: object, most: int = 40) -> str:
    """Users' text, short enough to draw."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def colors_of(labels: Iterable[str]) -> dict[str, str]:
    """A light color for each distinct label, on which black text can be read."""
    return {own: _LIGHT[number % len(_LIGHT)] for number, own in enumerate(dict.fromkeys(labels))}


@contextmanager
def canvas(width: float, height: float, path: PathLike | None) -> Iterator["Figure"]:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    if path is not None:
        kind = file_format(path, FIGURE_FORMATS, "a figure")
        check_writable(path)
    with _styling, matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        for ax in figure.axes:  # ticks are made when first drawn, which may be outside this scope
            ax.get_xticklabels(), ax.get_yticklabels()
        for text in figure.findobj(Text):
            text.set_parse_math(False)
    if path is not None:
        with atomic_writer(path) as file:
            save(figure, file, kind)


def save(figure: "Figure", file: IO[bytes], kind: str) -> None:
    import matplotlib

    # The filter stays, and covers only the warnings that this module causes.
    warnings.filterwarnings("ignore", "Glyph .* missing", module=__name__)
    with _styling, matplotlib.rc_context(_STYLE):
        figure.savefig(file, format=kind, dpi=200, metadata=_BARE[kind])
