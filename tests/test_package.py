import ast
import inspect
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import networkx as nx
import pytest

import ebmjax as ebm
from ebmjax.engine.solvers.base import Solver
from ebmjax.models import BUILT_IN

ROOT = Path(ebm.__file__).parent
# Each package may import those on earlier lines.
ORDER = [
    "errors keywords limits notes pandas_labels version",
    "runtime data",
    "elimination",
    "io engine models",
    "sampling",
    "kernels estimators",
    "inference",
    "results",
    "fitting",
    "procedures",
    "api",
    "theory latent",
    "analysis",
    "plot",
    "cli",
]
LAYERS = {name: layer for layer, names in enumerate(ORDER) for name in names.split()}


def test_imports_run_one_way():
    for path in ROOT.glob("*/**/*.py"):
        parts = path.relative_to(ROOT).parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]:
                    allowed = LAYERS.get(name, LAYERS["plot"]) < LAYERS[parts[0]]
                    assert allowed, f"{path} imports {name}"
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                assert not any(name.startswith("ebmjax") for name in names), f"{path} has an absolute import"


def executed(node):
    """The nodes under this one, without those that only a type checker reads."""
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from executed(child)


def imports():
    """The importing file, the imported file and the name, for all imports of ours, even inside functions."""
    for path in ROOT.glob("**/*.py"):
        for node in executed(ast.parse(path.read_text("utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) and node.level else ():
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                places = [base / f"{alias.name}.py", base / alias.name / "__init__.py", base.with_suffix(".py")]
                yield path, next((place for place in places if place.exists()), base / "__init__.py"), alias.name


def test_no_files_import_each_other():
    graph = nx.DiGraph([(importer, imported) for importer, imported, _ in imports()])
    assert graph.has_edge(ROOT / "sklearn.py", ROOT / "errors.py")
    assert next(nx.simple_cycles(graph), None) is None


def test_no_private_name_is_imported():
    assert not [(path, name) for path, _, name in imports() if name.startswith("_") and not name.endswith("__")]


def private_attributes(package):
    """The attributes with an underscore that this package's classes define, and those that it reads from others."""
    defined, read = set(), set()
    for node in (node for path in package.glob("**/*.py") for node in ast.walk(ast.parse(path.read_text("utf-8")))):
        if isinstance(node, ast.ClassDef):
            defined |= {member.name for member in node.body if isinstance(member, ast.FunctionDef)}
            assignments = [member for member in node.body if isinstance(member, ast.Assign | ast.AnnAssign)]
            defined |= {name.id for member in assignments for name in ast.walk(member) if isinstance(name, ast.Name)}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()"):
            defined.add(node.attr)
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
            read.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = getattr(node.args[1], "value", None)
            read |= {name} if isinstance(name, str) and name.startswith("_") and not name.endswith("__") else set()
    return defined, read


def test_a_private_attribute_is_found_where_it_is_defined_and_where_it_is_read(tmp_path):
    (tmp_path / "module.py").write_text("class A:\n    def _own(self, other):\n        return other._foreign\n")
    assert private_attributes(tmp_path) == ({"_own"}, {"_foreign"})


def test_no_private_attribute_crosses_packages():
    standard = {"_replace", "_asdict", "_fields", "_make", "_exit"}
    packages = [private_attributes(ROOT / name) for name in LAYERS]
    crossing = {name for defined, read in packages for name in read - defined - standard}
    assert not crossing


def classes():
    """Every class at the top level of a module that is in one of the packages."""
    for layer in LAYERS:
        package = import_module(f"ebmjax.{layer}")
        for module in pkgutil.walk_packages(getattr(package, "__path__", []), f"{package.__name__}."):
            for value in vars(import_module(module.name)).values():
                if isinstance(value, type) and value.__module__ == module.name:
                    yield value


def private_members(cls):
    """The underscored names that the class itself defines, but for those that Python's own machinery adds."""
    names = {name for name in [*vars(cls), *inspect.get_annotations(cls)] if name[0] == "_" and name[-1] != "_"}
    return names - {"_abc_impl", "_is_protocol"}


def test_no_class_overrides_a_private_member_of_another_package():
    for cls in classes():
        for base in cls.__mro__[1:]:
            library, *package = base.__module__.split(".")[:2]
            if library == "ebmjax" and package != cls.__module__.split(".")[1:2]:
                assert not private_members(cls) & private_members(base), f"{cls} overrides {base}"


def test_only_the_plan_builds_a_smooth_solver():
    solvers = {cls.__name__ for cls in classes() if issubclass(cls, Solver) and cls is not Solver}
    assert "Newton" in solvers
    users = {path for path, _, name in imports() if name in {*solvers, "NAMED_SOLVERS", "Stage"}}
    # The registry lists the solvers, and the options check a user's name against it.
    assert users - {ROOT / "engine/solvers/__init__.py", ROOT / "fitting/options.py"} == {ROOT / "fitting/plan.py"}


def test_fitting_imports_no_built_in_model():
    models = {cls.__name__ for cls in BUILT_IN.values()}
    for path, imported, name in imports():
        if path.is_relative_to(ROOT / "fitting"):
            assert name not in models and not imported.is_relative_to(ROOT / "models/builtin"), f"{path} imports {name}"


@pytest.mark.slow
def test_importing_is_lazy_and_changes_no_jax_setting():
    code = (
        "import sys, ebmjax; assert 'jax' not in sys.modules; import jax, optax; before = dict(jax.config.values); "
        "[getattr(ebmjax, name) for name in ebmjax.__all__]; assert jax.config.values == before; "
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
