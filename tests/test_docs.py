"""The manual's Python blocks and the examples run as written."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run_and_their_fits_converge(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(block, names)  # a fit that does not converge warns, and warnings are errors
    assert "ebm" in names


def test_networks_learn_what_the_ising_model_cannot():
    ising, *networks = runpy.run_path(str(ROOT / "examples" / "neural_energy.py"))["scores"].values()
    assert min(networks) > ising + 0.3  # the truth gains 0.37
