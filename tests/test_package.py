import ast
import subprocess
import sys
from pathlib import Path

import ebmjax as ebm

ROOT = Path(ebm.__file__).parent
LAYERS = {
    "errors": 0,
    "data": 1,
    "engine": 1,
    "models": 1,
    "sampling": 2,
    "estimators": 3,
    "fitting": 4,
    "analysis": 5,
    "theory": 5,
    "latent": 5,
    "plot": 6,
    "cli": 7,
}


def test_imports_run_one_way():
    for path in ROOT.glob("*/**/*.py"):
        parts = path.relative_to(ROOT).parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]:
                    allowed = name == "__version__" or LAYERS.get(name, LAYERS["plot"]) < LAYERS[parts[0]]
                    assert allowed, f"{path} imports {name}"
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                assert not any(name.startswith("ebmjax") for name in names), f"{path} has an absolute import"


def test_importing_is_lazy_and_changes_no_jax_setting():
    code = (
        "import sys, ebmjax; assert 'jax' not in sys.modules; import jax, optax; before = dict(jax.config.values); "
        "[getattr(ebmjax, name) for name in ebmjax.__all__]; assert jax.config.values == before; "
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
