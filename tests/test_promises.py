"""What a release promises: its public names and flags, and that its saved files always open.

`python -m tests.test_promises` rewrites `public.txt`, and adds any fixture that the current format lacks. A line of
`public.txt` may be added, or may gain a keyword with a default. Any other change to it breaks users' programs.
"""

import inspect
import json
from importlib import import_module
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import typer

import ebmjax as ebm
from ebmjax.cli import app
from ebmjax.io.container import FORMAT_VERSION
from tests import likert, oracle

FIXTURES = Path(__file__).parent / "fixtures"
MODULES = ["", ".analysis", ".estimators.neighborhoods", ".kernels", ".latent", ".plot", ".sklearn", ".theory"]
# Members by which the packages talk to each other. The manual does not show them, so they may change.
INTERNAL = {"definition", "column_rules", "for_table", "default_shape"}  # of models
INTERNAL |= {"traits", "run", "point_estimates", "batch_size"}  # of procedures
INTERNAL |= {"errors", "recipe", "checked", "heading", "layout", "to_dict", "titles", "frequencies"}  # of results
INTERNAL |= {"prepare", "can_reach", "tempered"}  # of kernels and their targets
INTERNAL |= {"compared_with", "subject", "unused_sites"}


def network(p, x):
    return jnp.tanh(x @ p["hidden"]) @ p["output"]


def tagger(p, x, y):
    return -jnp.sum(p["word"][y["words"]] * x * y["is_word"]) - p["stay"] * ((x[1:] == x[:-1]) * y["is_word"][1:]).sum()


def triple(p, x):
    return -x @ p["a"] - p["b"] * x.prod()


BANNED = np.arange(60) % 3 == 0
OWN = {  # The models that `load` needs, by fixture
    "own": ebm.Model(triple, {"a": jnp.zeros(3), "b": 0.0}, [2] * 3),
    "trainable": ebm.Model(triple, {"a": np.zeros(3), "b": 0.5}, [2] * 3, trainable={"a": True, "b": False}),
    "neural": ebm.Model(network, {"hidden": np.linspace(-1, 1, 6).reshape(3, 2), "output": np.ones(2)}, [2] * 3),
    "tagger": ebm.Model(tagger, {"word": np.zeros(2), "stay": 0.0}, [2] * 24, conditional=True),
    "forbidden": ebm.LogLinear(lambda x: jnp.stack([x.sum(), x @ BANNED]), [2] * 60, names=["edges", "banned"]),
}
WEIGHTED = ebm.Estimator(ebm.neighborhoods.flips(), jnp.log, "weighted", weights=[1, 4, 0.5])


def signature(function):
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return ""
    found = inspect.signature(function)
    shown = [p for p in found.parameters.values() if p.name not in ("self", "cls") and not p.name.startswith("_")]
    bare = [p.replace(annotation=p.empty) for p in shown]
    return str(found.replace(parameters=bare, return_annotation=found.empty)).replace("(**attributes)", "")


def public():
    """Each name with its object. A class's members include its fields, and those it inherits within the package."""
    for module in (import_module(f"ebmjax{name}") for name in MODULES):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if module is not ebm and getattr(ebm, name, None) is item:
                continue
            yield path, item
            bases = [base for base in getattr(item, "__mro__", ()) if base.__module__.startswith("ebmjax")]
            members = {key for base in bases for key in [*vars(base), *inspect.get_annotations(base)] if key[0] != "_"}
            if path.endswith("EnergyModel"):  # scikit-learn adds methods that vary with its version
                members = {key for key in members if not key.startswith("set_")}
            yield from ((f"{path}.{key}", getattr(item, key, None)) for key in sorted(members - INTERNAL))


def commands(command, path):
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{path} {name}")
    for option in command.params:
        yield f"{path} {'/'.join(option.opts + option.secondary_opts)}" + f" = {option.default}" * (not option.required)


def surface():
    def described(item):
        return signature(
            (item.__new__ if issubclass(item, tuple) else item.__init__) if inspect.isclass(item) else item
        )

    return [path + described(item) for path, item in public()] + list(commands(typer.main.get_command(app), "$ ebmjax"))


def test_the_public_surface_is_the_pinned_one():
    assert surface() == (FIXTURES / "public.txt").read_text("utf-8").splitlines()


def test_every_public_function_and_class_is_documented():
    kinds = (inspect.isfunction, inspect.isclass)
    assert [path for path, item in public() if any(kind(item) for kind in kinds) and not inspect.getdoc(item)] == []


def examples():
    """A function that makes a result of each kind, and of each variety that saves other members."""
    x, latent, rng = oracle.draw_ising(3, 300, spread=1), ebm.latent, np.random.default_rng(0)
    graphs = {"classes": latent.mixture(2, 3, leaves=4), "hmm": latent.hmm(2, 3, 8), "graph": latent.bridge(2, 3)}
    family = ["".join(row) for row in rng.choice(list("ACGU"), (200, 3))]
    states = rng.integers(0, 3, (300, 2))
    features = rng.normal(size=(300, 2))
    words = {"words": rng.integers(0, 2, (60, 24)), "is_word": np.arange(24) < rng.integers(2, 25, (60, 1))}
    tags = np.where(words["is_word"], words["words"] ^ (rng.random((60, 24)) < 0.2), -1)
    strip = np.where(np.arange(60) == 7, np.nan, np.cumsum(rng.random(60) < 0.3) % 2)
    chain = {"graph": [(i, i + 1) for i in range(59)], "tied": True}
    ties = np.where(BANNED, 0, rng.random(60) < 0.3)

    def drawn(name):
        return latent.sample(graphs[name], latent.random_tables(graphs[name]), 1000)

    return {
        "ising": lambda: ebm.fit(
            "ising", {"größe": np.where(x[:, 0], "yes", "no"), "b": x[:, 1]}, clusters=np.arange(300) // 3
        ),
        "potts": lambda: ebm.fit("potts", states, "rm", l2=1, fixed=["x0=1"]),
        "crf": lambda: ebm.fit("crf", x, y=features, model_options={"graph": [(0, 1)]}),
        "lasso": lambda: ebm.fit("ising", x, ebm.Lasso("nodewise", penalties=10)),
        "own": lambda: ebm.fit(OWN["own"], x),
        "contacts": lambda: ebm.contacts({"ref/5-7": "ACG", "b": "A-U", "c": "GCU"}, focus="ref", gaps="ignore"),
        "classes": lambda: latent.fit_classes(drawn("classes"), 2),
        "hmm": lambda: latent.fit_hmm(drawn("hmm").to_numpy(), 2),
        "graph": lambda: latent.fit_graph(graphs["graph"], drawn("graph")),
        "covariates": lambda: ebm.fit("ordinal", likert.table(), y=["age", "region"]),
        "regression": lambda: latent.fit_classes(likert.table(), 2, y=["age", "region"]),
        "generative": lambda: ebm.contacts(family, estimator="sml", held_out=0.2, l2=1),
        "neural": lambda: ebm.fit(OWN["neural"], x, optimizer=optax.adam(0.05), validation=0.2, max_steps=100),
        "trainable": lambda: ebm.fit(OWN["trainable"], x),
        "tagger": lambda: ebm.fit(OWN["tagger"], tags, "ml", y=words),
        "one_row": lambda: ebm.fit("ising", strip[None], "sml", model_options=chain),
        "forbidden": lambda: ebm.fit(OWN["forbidden"], ties[None], fixed={"banned": -np.inf}),
        "weighted": lambda: ebm.fit("ising", x, WEIGHTED),
    }


def contents(name, result):
    """What a user would get from the fixture of this name."""
    if isinstance(result, ebm.analysis.Contacts):
        own = {
            "text": result.to_text(),
            "mutations": result.score_mutations().tolist(),
            "counts": result.counts.tolist(),
        }
        return own | {"theta": result.fit.theta.tolist(), "notes": list(result.notes)}
    row = {column: [levels[1]] for column, levels in result.coding.items()}
    row |= {"age": [0.5], "region": ["south"]} if "covariates" in result._settings else {}
    arguments = [[[0, 1, 2]]] if isinstance(result, ebm.latent.HMMFit) else [row]
    arguments += [np.ones((1, 2))] * isinstance(getattr(result, "graph", None) or result.model, ebm.CRF)
    if name == "tagger":
        arguments += [{"words": np.arange(24)[None] % 2, "is_word": np.arange(24)[None] < 9}]
    if name == "forbidden":
        arguments = [np.where(BANNED, 0, 1)[None]]
    found = {"names": list(result.names), "status": result.status, "n": result.n, "notes": list(result.notes)}
    found |= {
        "coding": repr(dict(result.coding)),
        "theta": result.theta.tolist(),
        "score": result.score(*arguments).tolist(),
    }
    if result.errors.ready:
        found["se"] = np.nan_to_num(result.se, nan=-1).tolist()
        found["intervals"] = np.nan_to_num(result.conf_int(), nan=-1).ravel().tolist()
    if isinstance(result, ebm.Fit):
        found["unused_sites"] = result.unused_sites
        found["history"] = [] if result.history is None else result.history.to_numpy().ravel().tolist()
    if name == "weighted":
        found["criterion"] = result.score(row, kind="criterion").tolist()
    return found | ({"path": result.path.scores[0].tolist()} if getattr(result, "path", None) else {})


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.ebm")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_file_opens_whole(path):
    estimator = WEIGHTED if path.stem == "weighted" else None
    found = contents(path.stem, ebm.load(path, OWN.get(path.stem), estimator=estimator))
    for key, value in json.loads(path.with_suffix(".json").read_text("utf-8")).items():
        assert found[key] == pytest.approx(value), key


def test_each_kind_has_a_fixture_in_the_current_format():
    assert set(examples()) == {path.stem for path in FIXTURES.glob(f"format{FORMAT_VERSION}/*.ebm")}


if __name__ == "__main__":
    (folder := FIXTURES / f"format{FORMAT_VERSION}").mkdir(parents=True, exist_ok=True)
    (FIXTURES / "public.txt").write_text("\n".join(surface()) + "\n", "utf-8")
    for name, make in examples().items():
        if not (folder / f"{name}.ebm").exists():
            result = make()
            expected = json.dumps(contents(name, result), ensure_ascii=False)
            result.save(folder / f"{name}.ebm")
            (folder / f"{name}.json").write_text(expected + "\n", "utf-8")
