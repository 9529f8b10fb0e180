"""The command's store of compiled programs, which spares a second run most of its start."""

import os
import platform
import warnings
from contextlib import suppress
from pathlib import Path

_MOST_BYTES = 2**28


def enable_cache() -> None:
    """Call it before JAX is imported. A user's own settings stand, and an unusable folder means no cache."""
    if {"JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"} & os.environ.keys():
        return
    with suppress(OSError, RuntimeError):
        # A program is compiled for one kind of processor, and a cluster's hosts share their home folders.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ebmjax", platform.node())
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        size = 0
        for status, path in sorted(((p.stat(), p) for p in folder.iterdir()), key=lambda pair: -pair[0].st_mtime):
            if (size := size + status.st_size) > _MOST_BYTES or not status.st_size:
                path.unlink(missing_ok=True)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        warnings.filterwarnings(
            "ignore", "Error (reading|writing) persistent compilation cache"
        )  # JAX compiles instead
