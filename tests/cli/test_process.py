"""The command as a process: its output's encoding, its cache and Ctrl-C."""

import os
import subprocess
import sys

import pytest

from ebmjax.cli.cache import prune


@pytest.mark.slow
def test_piped_output_is_utf8_and_a_damaged_cache_is_mended(tmp_path):
    def run():
        environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "PYTHONIOENCODING": "cp1252"}
        table = "größe,答,n\n0,0,10\n0,1,40\n1,0,40\n1,1,10\n".encode()
        command = [sys.executable, "-m", "ebmjax", "fit", "-", "--counts", "n"]
        return subprocess.run(command, input=table, capture_output=True, env=environment, check=True)

    first = run()
    assert "größe:答" in first.stdout.decode("utf-8")
    entries = sorted(tmp_path.glob("ebmjax/*/jit_*"))
    assert len(entries) > 1
    damaged = {entry: entry.read_bytes()[: 100 * number] for number, entry in enumerate(entries)}
    for entry, start in damaged.items():
        entry.write_bytes(start)
    second = run()
    assert (second.stdout, b"cache" in second.stderr) == (first.stdout, False)
    assert all(len(entry.read_bytes()) > len(start) for entry, start in damaged.items())


def test_pruning_counts_the_files_in_subfolders(tmp_path):
    (tmp_path / "autotune").mkdir()
    for age, name in enumerate(["new", "autotune/new", "autotune/old", "old"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (1000 - age,) * 2)
    prune(tmp_path, 250)
    assert {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")} == {
        "new",
        "autotune",
        "autotune/new",
    }


INTERRUPTED = """
import gc, signal, time
import ebmjax.cli

def press(*_):
    gc.callbacks.clear()
    signal.raise_signal(signal.SIGINT)

def in_a_collection():
    gc.callbacks.append(press)
    gc.collect()

def swallowed():
    try:
        press()
    except BaseException:
        pass

def in_an_import():
    try:
        press()
    except KeyboardInterrupt as error:
        raise ImportError("initialization failed") from error

def command(arguments):
    try:
        globals()[arguments[0]]()
        for _ in range(2000):
            time.sleep(0.01)
        print("went on")
    finally:
        time.sleep(0.5)
        print("cleaned up")

signal.signal(signal.SIGINT, signal.default_int_handler)
ebmjax.cli.run = command
ebmjax.cli.main()
"""


@pytest.mark.parametrize("moment", ["press", "in_a_collection", "swallowed", "in_an_import"])
def test_ctrl_c_ends_the_command_and_lets_it_clean_up(moment):
    done = subprocess.run([sys.executable, "-c", INTERRUPTED, moment], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, "cleaned up\n", "")
