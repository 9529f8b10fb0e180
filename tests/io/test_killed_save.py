import os
import subprocess
import sys

import pytest

from ebmjax.io import partial_files
from ebmjax.io.writing import atomic_writer

KILLED = """
import os, signal, sys
from ebmjax.io import writing
from ebmjax.io import partial_files
if sys.argv[2] == "named":
    partial_files._open_nameless = lambda folder: None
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
    if (probe := partial_files._open_nameless(tmp_path)) is None:
        pytest.skip("this file system has no nameless files")
    probe.close()
    kill_a_save(tmp_path / "fit", "nameless")
    assert os.listdir(tmp_path) == ["fit"]


def test_without_nameless_files_the_next_save_clears_up_but_spares_a_living_one(tmp_path, monkeypatch):
    monkeypatch.setattr(partial_files, "_open_nameless", lambda folder: None)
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
