"""Damaged input gives a result or a named error, and a failed output costs nothing that was there."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.data.spec import ModelNeeds, TableSpec
from ebmjax.io.edge_lists import read_graph
from ebmjax.io.stream_coding import build_streamed_table
from ebmjax.runtime.devices import Processes
from tests.io.test_alignments import FASTA, STOCKHOLM

SAVED = sorted((Path(__file__).parent / "fixtures").glob("*/*.ebm"))
GRAPH = """edges = [["h", "a"], ["h", "b"], ["h", "c"]]
directed = true
tied = [["a", "b"]]
[hidden]
h = 2
[observed]
a = 3
b = 3
c = 4
"""
TABLE = "id,a,b\n" + "".join(f"{i},{i % 2},{'yes' if i % 3 else 'no'}\n" for i in range(14))


def mutated(text, rng):
    """With a few of its bytes changed, or stretches of it cut, repeated or moved."""
    content = bytearray(text.encode())
    for _ in range(rng.integers(1, 4)):
        start, source, length = *rng.integers(len(content) + 1, size=2), rng.integers(6)
        noise = bytes(rng.choice(list(b'>#/=[]{}",.-*azAZ09 \t\r\n\x00\xff'), rng.integers(3)).tolist())
        content[start : start + length] = content[source : source + rng.integers(9)] if rng.random() < 0.5 else noise
    return content


def read_streamed(path):
    return build_streamed_table(ebm.stream(path), TableSpec(), ModelNeeds(), Processes())


@pytest.mark.parametrize(
    ("text", "read"),
    [
        (FASTA, ebm.read_alignment),
        (">a/3-6\nACgU\n>b\nAC.U\n>c\nA-U\n", lambda path: ebm.read_alignment(path, focus="a")),
        (STOCKHOLM.replace("two LVD\n", "two LVD\n#=GC RF xx.xxx\n"), ebm.read_alignment),
        (GRAPH, lambda path: ebm.latent.plan(ebm.latent.read_graph(path))),
        ("from,to\na,b\nb,c\n", lambda path: ebm.Ising(list("abc"), graph=read_graph(path, list("abc")))),
        (TABLE, read_streamed),
    ],
    ids=["fasta", "a3m", "stockholm", "latent graph", "edge list", "stream"],
)
def test_fuzzed_text(text, read, tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(int(os.environ.get("EBMJAX_FUZZ", 600))):
        (tmp_path / "file").write_bytes(mutated(text, rng))
        try:
            outcomes.add(read(tmp_path / "file") is not None)
        except ebm.InputError:
            outcomes.add(False)
    assert outcomes == {True, False}


def leaves(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from leaves(value)


@pytest.mark.parametrize("path", [path for path in SAVED if path.stem != "own"], ids=lambda path: path.stem)
def test_fuzzed_saved_files(path, tmp_path):
    """The archive stays whole, so that the damage gets past its checksums."""
    rng, refused = np.random.default_rng(0), 0
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(int(os.environ.get("EBMJAX_FUZZ", 600)) // 4):
        meta, changed = json.loads(members["meta.json"]), dict(members)
        if rng.random() < 0.7:
            places = list(leaves(meta))
            parent, key = places[rng.integers(len(places))]
            parent[key] = [None, -1, 10**12, "x", [], {}, [[1]], 1.5][rng.integers(8)]
        else:
            np.save(array := io.BytesIO(), [np.zeros(2), np.zeros((0, 3)), np.array("x"), np.array(1)][rng.integers(4)])
            changed[rng.choice(list(members)[1:])] = array.getvalue()
        with zipfile.ZipFile(tmp_path / "file", "w") as archive:
            for name, content in (changed | {"meta.json": json.dumps(meta)}).items():
                archive.writestr(name, content)
        try:
            result = ebm.load(tmp_path / "file")
            repr(result), result.to_frame(), getattr(result, "summary", str)()
        except ebm.InputError:
            refused += 1
    assert refused


OUTPUTS = [
    ["fit", "t.csv", flag, name]
    for flag, name in [
        ("--out", "o"),
        ("--csv", "o.csv"),
        ("--edges", "o.graphml"),
        ("--plot", "o.png"),
        ("--report", "o"),
    ]
]
OUTPUTS += [["latent", "classes", "t.csv", "-k", 1, "--states", "o"], ["contacts", "f.fa", "--save-counts", "o"]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text(TABLE)
    (tmp_path / "f.fa").write_text(">a\nAC\n>b\nGC\n")
    return tmp_path


@pytest.mark.parametrize("command", OUTPUTS, ids=lambda command: command[-2])
def test_a_full_disk_costs_neither_the_earlier_file_nor_the_printed_result(cli, folder, monkeypatch, command):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (folder / command[-1]).write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    outcome = cli(*command)
    assert (outcome.code, (folder / command[-1]).read_text(), len(list(folder.iterdir()))) == (2, "earlier", 3)
    assert outcome.out
    assert "No space left" in outcome.err


@pytest.mark.parametrize("command", [*OUTPUTS, ["fit", "t.csv", "--checkpoint", "o"], ["sweep", "--out", "o"]])
def test_an_unwritable_path_is_found_before_the_input_is_read(cli, folder, command):
    (folder / "t.csv").unlink(), (folder / "f.fa").unlink()
    outcome = cli(*command[:-1], f"absent/{command[-1]}")
    assert (outcome.code, "Cannot write 'absent/" in outcome.err) == (2, True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("sink", ["closed pipe", "/dev/full"])
def test_a_lost_standard_output_still_saves_the_fit(folder, sink):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:
        out = pipe if sink == "closed pipe" else full
        command = [sys.executable, "-m", "ebmjax", "fit", "t.csv", "--out", "o"]
        done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True)
    assert (done.returncode != 0, "Traceback" in done.stderr, "Exception" in done.stderr) == (True, False, False)
    assert ebm.load("o").converged
    assert list(Path(os.environ["XDG_CACHE_HOME"]).glob("ebmjax/*/jit_*"))
