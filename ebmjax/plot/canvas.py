"""Making and saving a figure. It needs no screen, never reads users' text as LaTeX, and is saved atomically."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

from ..errors import printable
from ..io.writing import FIGURE_FORMATS, PathLike, atomic_writer, check_writable, file_format

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POSITIVE = "#2166ac"  # blue
NEGATIVE = "#c7372f"  # red
NEUTRAL = "#555555"  # grey

# Paul Tol's light scheme, which readers with any common color blindness can tell apart.
_LIGHT_COLORS = ("#77aadd", "#ee8866", "#eedd88", "#ffaabb", "#44bb99", "#99ddff", "#bbcc33", "#aaaa00", "#dddddd")
# Files are saved without a date, so that the same figure always gives the same bytes.
_METADATA: dict[str, Any] = {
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
# Matplotlib's settings are global. Without this lock, two threads that drew at once could leave them changed.
_styling = threading.RLock()


def label(text: object, max_length: int = 40) -> str:
    """A user's text as a printable label. An ellipsis replaces the middle of one longer than `max_length`."""
    text = printable(text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def colors_of(labels: Iterable[str]) -> dict[str, str]:
    """A light color for each distinct label, on which black text can be read."""
    return {name: _LIGHT_COLORS[number % len(_LIGHT_COLORS)] for number, name in enumerate(dict.fromkeys(labels))}


@contextmanager
def canvas(width: float, height: float, path: PathLike | None) -> Iterator["Figure"]:
    """A figure of this size in inches, in the library's style. It is saved to `path`, if any, when the block ends."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    if path is not None:
        kind = file_format(path, FIGURE_FORMATS, "a figure")
        check_writable(path)
    with _styling, matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        # Matplotlib makes ticks when they are first needed. Make them now, while the style applies.
        for ax in figure.axes:
            ax.get_xticklabels()
            ax.get_yticklabels()
        for text in figure.findobj(Text):
            text.set_parse_math(False)
    if path is not None:
        with atomic_writer(path) as file:
            save(figure, file, kind)


def save(figure: "Figure", file: IO[bytes], kind: str) -> None:
    """Write the figure to an open file, in the format `kind`: png, pdf or svg."""
    import matplotlib

    # Removing a filter is not thread-safe, so this one stays. It covers only the warnings that this module causes.
    warnings.filterwarnings("ignore", "Glyph .* missing", module=__name__)
    with _styling, matplotlib.rc_context(_STYLE):
        figure.savefig(file, format=kind, dpi=200, metadata=_METADATA[kind])
