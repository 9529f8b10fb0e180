"""A test passes on the fit's notes that bear on it. It finds them by their topics, in copies and saved files too."""

import pickle

import pytest

import ebmjax as ebm
from ebmjax.io.container import read_container, write_container
from ebmjax.notes import Note, Topic


@pytest.fixture(scope="module")
def fit():
    """Its notes say that a row was dropped, which bears on no test, and that there is a ridge, which does."""
    return ebm.fit("ising", {"a": [0, 0, 1, 1, 1], "b": [0, 1, 0, 1, None]}, counts=[40, 10, 10, 40, 1], l2=1)


def test_a_note_is_passed_on_whatever_its_words(fit, tmp_path):
    notes = ("Penalised is only a word here.", Note("A prior was used.", topic=Topic.RIDGE))
    reworded = ebm.Fit(**vars(fit) | {"notes": notes})
    reworded.save(tmp_path / "fit")
    for result in (reworded, pickle.loads(pickle.dumps(reworded)), ebm.load(tmp_path / "fit")):
        assert result.notes == notes
        assert ebm.wald(result, "a:b").notes == ("A prior was used.",)


def test_a_file_without_topics_passes_on_the_same_notes(fit, tmp_path):
    fit.save(tmp_path / "fit")
    saved = read_container(tmp_path / "fit", ["fit"])
    meta = {key: value for key, value in saved.meta.items() if key not in ("topics", "kind", "arrays")}
    write_container(tmp_path / "fit", "fit", meta, saved.arrays)
    assert len(fit.notes) == 2
    assert ebm.wald(ebm.load(tmp_path / "fit"), "a:b").notes == fit.notes[1:]
