"""Python's errors and notes speak of keywords, and the command's speak of flags."""

import pytest

import ebmjax as ebm
from ebmjax.cli import app
from ebmjax.cli.flags import FlagSpelling
from ebmjax.io.container import read_container, write_container
from ebmjax.keywords import Keyword
from tests.cli import messages, troubles


def test_no_string_outside_the_command_spells_a_flag():
    outside = [message for message in messages.in_package() if not message.place.startswith("cli")]
    assert [message for message in outside if messages.FLAGS.intersection(messages.flags_in(message.text))] == []


@pytest.mark.parametrize(
    ("command", "keyword", "expected"),
    [
        ("fit", Keyword("y"), "--features"),
        ("fit", Keyword("header", False, "read_table"), "--no-header"),
        ("fit", Keyword("na", {"age": -99}), "--na age=-99"),
        ("fit", Keyword("na", "a, b"), "--na '\"a, b\"'"),
        ("fit", Keyword("l2", {"*": 1, "fields.*": 0.1}), "--l2 1 --l2-fields 0.1"),
        ("fit", Keyword("model_options", {"hidden": 2}), "--hidden 2"),
        ("fit", Keyword("refit", "sml"), "--refit-by sml"),
        ("fit", Keyword.call("contrasts"), "--errors"),
        ("fit", Keyword("draws"), "draws= (in Python)"),
        ("efficiency", Keyword("draws"), "--draws"),
        ("efficiency", Keyword.call("stream"), "ebmjax.stream() (in Python)"),
        ("sweep", Keyword("draws", 500), "--draws-each 500"),
        ("sample", Keyword("refit", "sml"), "--refit-by sml (in ebmjax fit)"),
        ("latent classes", Keyword("k", range(1, 7)), "-k 1..6"),
        ("latent graph", Keyword("moments", False), "--no-moments"),
    ],
)
def test_a_keyword_is_spelled_as_a_flag_only_if_the_command_has_it(command, keyword, expected):
    assert FlagSpelling(app, [*command.split(), "table.csv"])(keyword) == expected


@pytest.mark.parametrize("trouble", ["likert", "nines", "counted", "twins", "unclear", "two_headers", "no_whole_row"])
def test_an_error_speaks_of_keywords_in_python_and_of_flags_in_the_command(cli, tmp_path, trouble):
    content = troubles.FILES[trouble]()
    path = tmp_path / "table.csv"
    path.write_text(content if isinstance(content, str) else troubles.text(content), "utf-8")
    with pytest.raises(ebm.InputError) as error:
        ebm.fit("ising", path)
    assert messages.python_keywords(f"Error: {error.value}") and not messages.flags_in(str(error.value))
    said = cli("fit", path).err
    assert messages.flags_in(said) and not messages.python_keywords(said)


@pytest.fixture
def saved(cli, tmp_path):
    """The path of a fit that the command saved, with a note that names `levels`."""
    (tmp_path / "table.csv").write_text("sex,b,n\nf,0,40\nf,1,10\nm,0,10\nm,1,40\n")
    assert "use --levels sex=m,f." in cli("fit", tmp_path / "table.csv", "--counts", "n", "--out", tmp_path / "fit").err
    return tmp_path / "fit"


def test_a_note_that_the_command_saved_speaks_of_keywords_in_python(saved):
    (note,) = ebm.load(saved).notes
    assert note.endswith("use levels={'sex': ['m', 'f']}.")


@pytest.mark.parametrize(
    "remedy",
    [
        3,
        {},
        {"finding": "", "template": "{} {}", "arguments": []},
        {"finding": "", "template": "{}", "arguments": [{}]},
    ],
)
def test_a_damaged_remedy_is_reported_as_damage(saved, tmp_path, remedy):
    container = read_container(saved, ["fit"])
    write_container(tmp_path / "fit", "fit", container.meta | {"remedies": [remedy]}, container.arrays)
    with pytest.raises(ebm.InputError, match="damaged"):
        ebm.load(tmp_path / "fit")
