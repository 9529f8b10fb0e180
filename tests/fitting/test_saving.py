import json
import os
import zipfile

import numpy as np
import pytest

import ebmjax as ebm

PAIRS = {"a": ["no", "no", "yes", "yes"], "é": [1, 2, 1, 2]}


@pytest.fixture(scope="module")
def result():
    return ebm.fit("ising", PAIRS, counts=[40, 10, 20, 30], l2=0.5, fixed={"a": -1}, na=9)


@pytest.fixture
def path(result, tmp_path):
    result.save(tmp_path / "fit.ebm")
    return tmp_path / "fit.ebm"


def test_a_fit_comes_back_whole(result, path):
    loaded = ebm.load(path)
    for name in ["theta", "se", "cov", "H", "J", "l2", "fixed"]:
        np.testing.assert_array_equal(getattr(loaded, name), getattr(result, name))
    for name in ["names", "status", "notes", "n", "coding", "settings", "objective", "steps", "model"]:
        assert getattr(loaded, name) == getattr(result, name)
    assert loaded.to_spins().summary() == result.to_spins().summary()
    np.testing.assert_array_equal(loaded.score(PAIRS), result.score(PAIRS))
    loaded.save(path.with_name("again"))
    assert ebm.load(path.with_name("again")).summary() == result.summary()


def test_withheld_errors_stay_withheld(tmp_path):
    with pytest.warns(ebm.FitWarning):
        ebm.fit("ising", PAIRS, counts=[10, 10, 10, 0]).save(tmp_path / "fit")
    loaded = ebm.load(tmp_path / "fit")
    assert (loaded.status, np.isnan(loaded.se).tolist()) == ("unbounded", [False, False, True])


@pytest.mark.slow
def test_a_users_model_is_passed_back_in(tmp_path):
    def model(sign=-1, size=2):
        return ebm.Model(lambda p, x, y: sign * y * x @ p[:2], np.zeros(size), [2, 2], conditional=True)

    mine = ebm.Estimator(
        ebm.neighborhoods.sites(), ebm.Transfer.from_log_odds(lambda t: -(np.e ** (-t / 2)), concave=True), "pl"
    )
    result = ebm.fit(model(), PAIRS, mine, y=[1.0, 2, 3, 4])
    result.save(path := tmp_path / "fit")
    loaded = ebm.load(path, model(), estimator=mine)
    np.testing.assert_array_equal(*(f.score(PAIRS, [1.0, 2, 3, 4], kind="criterion") for f in (loaded, result)))
    for given, message in [(None, "Pass it back in"), (model(size=3), "not the model"), (model(1), "energy differs")]:
        with pytest.raises(ebm.InputError, match=message):
            ebm.load(path, given)
    with pytest.raises(ebm.InputError, match="own estimator"):
        ebm.load(path, model()).score(PAIRS, [1.0, 2, 3, 4], kind="criterion")


def test_a_cut_or_altered_file_is_refused_or_reads_the_same(result, path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(ebm.InputError, match="truncated"):
            ebm.load(path)
    for place in rng.integers(len(whole), size=300):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            loaded = ebm.load(path)
        except ebm.InputError:
            continue
        assert loaded.summary() == result.summary()


def test_a_newer_file(path):
    with zipfile.ZipFile(path) as archive:
        meta = json.loads(archive.read("meta.json"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("meta.json", json.dumps({**meta, "version": 99}))
    with pytest.raises(ebm.InputError, match=r"newer.*Upgrade"):
        ebm.load(path)


def test_a_pickle_is_never_opened(path):
    with zipfile.ZipFile(path) as archive:
        meta = archive.read("meta.json")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("meta.json", meta)
        with archive.open("theta.npy", "w") as member:
            np.save(member, np.array([{}], object))
    with pytest.raises(ebm.InputError, match="allow_pickle"):
        ebm.load(path)


def test_a_failed_save_keeps_the_earlier_file(result, path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ebm.InputError, match="No space"):
        result.save(path, covariance=False)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
