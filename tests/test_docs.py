"""The manual's Python blocks run as written."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from ebmjax.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.optimised] if page.name == "likert.md" else [])
        for page in PAGES
    ],
)
@pytest.mark.slow
def test_python_blocks_run_and_their_fits_converge(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    names, text = {}, page.read_text("utf-8")
    if "bfi.csv" in text:  # The benchmarks run this study at its full size.
        (tmp_path / "bfi.csv").symlink_to(request.getfixturevalue("shared") / "data" / "bfi.csv")
        text = re.sub(r"(resamples|permutations)=\d+", r"\1=2", text)
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)  # a fit that does not converge warns, and warnings are errors
    assert "ebm" in names


def test_the_readme_shows_real_output(cli, tmp_path, monkeypatch):
    command, *shown = re.search(r"```console\n\$ ebmjax (.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)[
        1
    ].splitlines()
    monkeypatch.chdir(tmp_path)
    printed = cli(*command.replace("ebmjax/", f"{ROOT}/ebmjax/").split()).out.splitlines()
    assert set(shown) - set(printed) == {"…"}


def test_the_manuals_commands_parse_and_its_links_lead_somewhere():
    pages = {page.resolve(): page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
    for page, text in pages.items():
        for line in re.findall(
            r"\bebmjax ([a-z].*)", "".join(re.findall(r"```(?:sh|console)\n(.*?)```", text, re.DOTALL))
        ):
            command, words = typer.main.get_command(app), shlex.split(line.partition(" > ")[0])
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            assert command.make_context("ebmjax", words).params
        for target, anchor in re.findall(
            r"\]\(([\w./-]*)#?([\w-]*)\)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        ):
            path = (page.parent / target).resolve() if target else page
            titles = re.findall(r"(?m)^#+ (.*)", pages.get(path, ""))
            assert path.exists(), (page.name, target)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles)], (
                page.name,
                anchor,
            )
