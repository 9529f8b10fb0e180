"""A file that is written beside its path and then renamed, and that leaves nothing behind if its process is killed.

On Linux it has no name until it is whole. Elsewhere it has a hidden name, and its writer holds a lock on it. The lock
ends with the process, so the next write in that folder can tell that the file was abandoned, and removes it.
"""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_NAME = ".ebmjax-{}.tmp"
_SECONDS_TO_LOCK = 60  # An empty file this new may belong to a writer that has yet to lock it.


@contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    """A file that replaces `target` once it is whole and on disk."""
    _remove_abandoned(target.parent)
    partial = target.with_name(_NAME.format(secrets.token_hex(6)))
    nameless = _open_nameless(target.parent)
    try:
        with nameless or open(partial, "xb") as file:
            with suppress(OSError):  # Some file systems have no locks.
                _lock(file, exclusive=True)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                _give_name(nameless, partial)
            if target.exists():
                partial.chmod(target.stat().st_mode)
            if sys.platform == "win32":  # Windows cannot rename an open file.
                file.close()
            partial.replace(target)
    finally:
        with suppress(OSError):
            partial.unlink()


def _open_nameless(folder: Path) -> IO[bytes] | None:
    """A new file in the folder that has no name yet, or None if the system or the file system has no such files."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


def _give_name(file: IO[bytes], path: Path) -> None:
    # Python follows the descriptor's link only if it is given a folder's descriptor too.
    descriptors = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(file.fileno()), path, src_dir_fd=descriptors)
    finally:
        os.close(descriptors)


def _lock(file: IO[bytes], exclusive: bool) -> None:
    """Lock the file, or raise `OSError` if a writer holds it. Windows needs no lock, since it removes no open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path) -> None:
    """Delete the partial files in the folder that no living writer has locked."""
    for path in folder.glob(_NAME.format("[0-9a-f]" * 12)):
        with suppress(OSError):
            status = path.stat()
            if path.is_file() and (status.st_size or time.time() - status.st_mtime > _SECONDS_TO_LOCK):
                with path.open("rb") as file:
                    _lock(file, exclusive=False)
                path.unlink()
