"""Keeps compiled programs on disk between runs of the command, so that a second run starts much sooner."""

import glob
import os
import platform
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

_MOST_BYTES = 2**28
_UNREADABLE = "Error reading persistent compilation cache entry for '(.*?)'"


def enable_cache() -> None:
    """Turn on JAX's persistent cache, unless the user has set it up or its folder cannot be used.

    This must be called before JAX is imported.
    """
    if {"JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"} & os.environ.keys():
        return
    with suppress(OSError, RuntimeError):
        # A program is compiled for one kind of processor, and a cluster's hosts share their home folders.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ebmjax", platform.node())
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        prune(folder, _MOST_BYTES)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
        _delete_unreadable_entries(folder)


def prune(folder: Path, most_bytes: int) -> None:
    """Delete the oldest files until the rest fit in `most_bytes`. Subfolders count, since XLA uses one on a GPU."""
    files = {}
    for path in folder.rglob("*"):
        with suppress(OSError):  # Another command may be pruning too.
            if path.is_file():
                files[path] = path.stat()
    size = 0
    for path in sorted(files, key=lambda path: files[path].st_mtime, reverse=True):
        size += files[path].st_size
        if size > most_bytes:
            with suppress(OSError):
                path.unlink()


def _delete_unreadable_entries(folder: Path) -> None:
    """From now on, delete any entry of the cache that JAX warns it cannot read.

    JAX then compiles again, but it stores the result only if no file is in the way. Its warning names the function
    and not the file, so all of that function's entries are deleted.
    """
    show_other = warnings.showwarning

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        unreadable = re.match(_UNREADABLE, str(message))
        if unreadable is None:
            show_other(message, *details, **more)
            return
        for path in folder.glob(f"{glob.escape(unreadable[1])}-*"):
            with suppress(OSError):
                path.unlink()

    warnings.showwarning = show
    warnings.filterwarnings("always", _UNREADABLE)
