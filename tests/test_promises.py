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
OWN = ebm.Model(lambda p, x: -x @ p["a"] - p["b"] * x.prod(), {"a": jnp.zeros(3), "b": 0.0}, [2] * 3)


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
    """A result of each kind, and of each variety that saves other members."""
    x, latent, rng = oracle.draw_ising(3, 300, spread=1), ebm.latent, np.random.default_rng(0)
    graphs = {"classes": latent.mixture(2, 3, leaves=4), "hmm": latent.hmm(2, 3, 8), "graph": latent.bridge(2, 3)}
    drawn = {name: latent.sample(graph, latent.random_tables(graph), 1000) for name, graph in graphs.items()}
    family = ["".join(row) for row in rng.choice(list("ACGU"), (200, 3))]
    return {
        "ising": ebm.fit(
            "ising", {"größe": np.where(x[:, 0], "yes", "no"), "b": x[:, 1]}, clusters=np.arange(300) // 3
        ),
        "potts": ebm.fit("potts", rng.integers(0, 3, (300, 2)), "rm", l2=1, fixed=["x0=1"]),
        "crf": ebm.fit("crf", x, y=rng.normal(size=(300, 2)), model_options={"graph": [(0, 1)]}),
        "lasso": ebm.fit("ising", x, ebm.Lasso("nodewise", penalties=10)),
        "own": ebm.fit(OWN, x),
        "contacts": ebm.contacts({"ref/5-7": "ACG", "b": "A-U", "c": "GCU"}, focus="ref", gaps="ignore"),
        "classes": latent.fit_classes(drawn["classes"], 2),
        "hmm": latent.fit_hmm(drawn["hmm"].to_numpy(), 2),
        "graph": latent.fit_graph(graphs["graph"], drawn["graph"]),
        "covariates": ebm.fit("ordinal", likert.table(), y=["age", "region"]),
        "regression": latent.fit_classes(likert.table(), 2, y=["age", "region"]),
        "generative": ebm.contacts(family, estimator="sml", held_out=0.2, l2=1),
    }


def contents(result):
    """What a user would get from it."""
    if isinstance(result, ebm.analysis.Contacts):
        own = {
            "text": result.to_text(),
            "mutations": result.score_mutations().tolist(),
            "counts": result.counts.tolist(),
        }
        return own | {"theta": result.fit.theta.tolist(), "notes": list(result.notes)}
    row = {name: [levels[1]] for name, levels in result.coding.items()}
    row |= {"age": [0.5], "region": ["south"]} if "covariates" in result._settings else {}
    arguments = [[[0, 1, 2]]] if isinstance(result, ebm.latent.HMMFit) else [row]
    arguments += [np.ones((1, 2))] * isinstance(getattr(result, "graph", None) or result.model, ebm.CRF)
    found = {"names": list(result.names), "status": result.status, "n": result.n, "notes": list(result.notes)}
    found |= {
        "coding": repr(dict(result.coding)),
        "theta": result.theta.tolist(),
        "score": result.score(*arguments).tolist(),
    }
    found |= {"se": np.nan_to_num(result.se, nan=-1).tolist()} if result.errors.ready else {}
    return found | ({"path": result.path.scores[0].tolist()} if getattr(result, "path", None) else {})


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.ebm")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_file_opens_whole(path):
    found = contents(ebm.load(path, OWN if path.stem == "own" else None))
    for key, value in json.loads(path.with_suffix(".json").read_text("utf-8")).items():
        assert found[key] == pytest.approx(value), key


def test_each_kind_has_a_fixture_in_the_current_format():
    assert {"ising", "contacts", "classes", "regression", "hmm", "graph"} <= {
        p.stem for p in FIXTURES.glob(f"format{FORMAT_VERSION}/*.ebm")
    }


if __name__ == "__main__":
    (folder := FIXTURES / f"format{FORMAT_VERSION}").mkdir(parents=True, exist_ok=True)
    (FIXTURES / "public.txt").write_text("\n".join(surface()) + "\n", "utf-8")
    for name, result in examples().items():
        if not (folder / f"{name}.ebm").exists():
            result.save(folder / f"{name}.ebm")
            (folder / f"{name}.json").write_text(json.dumps(contents(result), ensure_ascii=False) + "\n", "utf-8")
