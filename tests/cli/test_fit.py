import json
import os
import re
import subprocess
import sys

import pytest

import ebmjax as ebm

PAIRS = "a,b,n\n0,0,10\n0,1,40\n1,0,40\n1,1,10\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "pairs.csv").write_text(PAIRS)
    return tmp_path / "pairs.csv"


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_json_and_the_saved_file(cli, path):
    outcome = cli("fit", path, "--counts", "n", "--json", "--out", path.with_name("fit"))
    result = strict_json(outcome.out)
    assert (outcome.code, result["status"], result["n"]) == (0, "converged", 100)
    assert result["coding"] == {"a": [0, 1], "b": [0, 1]}
    assert result["parameters"][2] == {"name": "a:b", "estimate": pytest.approx(-2.772589), "se": pytest.approx(0.5)}
    assert ebm.load(path.with_name("fit")).se[2] == result["parameters"][2]["se"]


def test_options_reach_the_fit(cli, path):
    path.write_text("skip me\nid|b|a|n|junk\n1|0|0|10|x\n2|1|0|40|y\n3|0|1|40|z\n4|1|1|10|z\n5|9|1|3|x\n")
    flags = ["--skip", 1, "--delimiter", "|", "--header", "--columns", "a,b", "--na", 9, "--levels", "b=1,0", "--spins"]
    outcome = cli("fit", path, "--counts", "n", *flags)
    assert outcome.out.splitlines()[-1].split()[:3] == ["a:b", "0.6931", "0.1250"]
    assert "Used 100 of 103 rows" in outcome.err
    assert "Used" not in outcome.out


def test_no_trustworthy_optimum_exits_with_3(cli, path):
    path.write_text(PAIRS.replace("1,1,10", "1,1,0"))
    outcome = cli("fit", path, "--counts", "n", "--json")
    assert (outcome.code, strict_json(outcome.out)["parameters"][2]["se"]) == (3, None)
    assert cli("fit", path, "--counts", "n").out.splitlines()[-1].split()[2:] == ["-"] * 5
    assert cli("fit", path, "--counts", "n", "--l2", 1).code == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--counts n"),
        (["--counts", "m"], "no column 'm'"),
        (["--counts", "n", "--model", "isng"], "Did you mean 'ising'"),
        (["--counts", "n", "--l2", "nan"], "finite"),
        (["--out", "/no/such/folder/fit"], "Cannot write"),
        (["--bogus"], "No such option"),
    ],
)
def test_bad_input_exits_with_2(cli, path, flags, message):
    outcome = cli("fit", path, *flags)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_the_table_is_never_overwritten(cli, path):
    assert cli("fit", path, "--counts", "n", "--out", path).code == 2
    assert path.read_text() == PAIRS


def test_names_stay_text(cli, path):
    path.write_text(PAIRS.replace("a,b", "[bold]a,\x1b[2Jb"))
    out = cli("fit", path, "--counts", "n").out
    assert "[bold]a:\\x1b[2Jb" in out
    assert "\x1b" not in out


def test_the_demo_credits_its_table(cli):
    outcome = cli("demo")
    assert (outcome.code, "665 rows" in outcome.out, "Whittaker" in outcome.err) == (0, True, True)


@pytest.mark.slow
def test_a_process_reads_standard_input_in_an_ascii_locale():
    command = [sys.executable, "-m", "ebmjax", "fit", "-", "--counts", "n"]
    done = subprocess.run(
        command, input=PAIRS, capture_output=True, text=True, env={**os.environ, "PYTHONIOENCODING": "ascii"}
    )
    progress = r"(?m)^\d+ s  .*\n"  # which a busy machine prints
    assert (done.returncode, re.sub(progress, "", done.stderr)) == (0, "")
    assert "-2.7726" in done.stdout


def test_help_does_not_import_jax():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ebmjax", "fit", "--help"], capture_output=True, text=True
    )
    assert "--estimator" in done.stdout
    assert not {"jax", "numpy"} & {line.split()[-1] for line in done.stderr.splitlines()}
