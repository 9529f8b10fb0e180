"""A saved latent fit with one member missing or malformed is refused when it is opened, or else works."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ebmjax as ebm

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
MALFORMED = [None, "text", -1, [[]], {"a": 1}]


def members_of(kind):
    with zipfile.ZipFile(FIXTURES / f"{kind}.ebm") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return json.loads(members.pop("meta.json")), members


def opened(path, meta, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"meta.json": json.dumps(meta), **members}.items():
            archive.writestr(name, content)
    return ebm.load(path)


def variants(mapping):
    for key in mapping:
        yield {name: value for name, value in mapping.items() if name != key}
        yield from (mapping | {key: value} for value in MALFORMED)


def damaged(meta, members):
    yield from ((changed, members) for changed in variants(meta))
    for part in ("settings", "graph"):
        yield from ((meta | {part: changed}, members) for changed in variants(meta[part]))
    for name in meta["arrays"]:
        yield meta | {"arrays": [other for other in meta["arrays"] if other != name]}, members
        for array in (np.zeros((3, 2)), np.array(["text"])):
            np.save(content := io.BytesIO(), array)
            yield meta, members | {f"{name}.npy": content.getvalue()}


@pytest.mark.slow_except("regression")
@pytest.mark.parametrize("kind", ["classes", "regression", "hmm", "graph"])
def test_a_damaged_file_is_refused_or_gives_the_same_numbers(kind, tmp_path):
    whole = ebm.load(FIXTURES / f"{kind}.ebm")
    rows = whole.sample(3, 4) if kind == "hmm" else whole.sample(3)
    given = {"y": np.ones((3, 2))} if kind == "regression" else {}
    scores = whole.score(rows, **given)
    for meta, members in damaged(*members_of(kind)):
        try:
            fit = opened(tmp_path / "damaged.ebm", meta, members)
        except ebm.InputError as error:
            assert "damaged.ebm" in str(error)
            continue
        assert (fit.bic, fit.names, bool(fit.device)) == (whole.bic, whole.names, True)
        np.testing.assert_allclose(fit.score(rows, **given), scores)


def test_the_error_names_the_setting_that_is_lacking(tmp_path):
    meta, members = members_of("regression")
    del meta["settings"]["shares"]
    with pytest.raises(ebm.InputError, match="its settings lack 'shares'"):
        opened(tmp_path / "damaged.ebm", meta, members)
