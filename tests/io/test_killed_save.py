import os
import subprocess
import sys

import pytest

from ebmjax.io.writing import atomic_writer

KILLED = """
import os, signal, sys
from ebmjax.io import writing
if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
with writing.atomic_writer(sys.argv[1]) as file:
    file.write(b"half")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def kill_a_save(path, kind):
    path.write_bytes(b"earlier")
    assert subprocess.run([sys.executable, "-c", KILLED, path, kind]).returncode == -9
    assert path.read_bytes() == b"earlier"


def test_a_killed_save_leaves_nothing(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        pytest.skip("this file system has no nameless files")
    kill_a_save(tmp_path / "fit", "nameless")
    assert os.listdir(tmp_path) == ["fit"]


def test_without_nameless_files_the_next_save_clears_up_but_spares_a_living_one(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    kill_a_save(tmp_path / "fit", "named")
    assert len(os.listdir(tmp_path)) == 2
    with atomic_writer(tmp_path / "slow") as slow:
        slow.write(b"slow")
        slow.flush()
        with atomic_writer(tmp_path / "quick") as quick:
            quick.write(b"quick")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "fit": b"earlier",
        "slow": b"slow",
        "quick": b"quick",
    }
