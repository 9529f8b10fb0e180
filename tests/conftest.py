import contextlib
import gc
import io
import math
import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import jax
import pytest

from ebmjax.cli import run
from ebmjax.limits import changed_limits
from ebmjax.runtime.memory import release_programs

# Most tests' problems are tiny, so compiling them would take far longer than running them. The others are `optimised`.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version__.startswith("0.10."):  # later versions abort on these flags
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
gc.set_threshold(200_000, 50, 1000)  # traces make many objects that live long
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the workers, which each have one core


def pytest_configure(config):
    """The workers, the quick and slow tests, and later runs share compiled programs. `--cache-clear` removes them."""
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _compiler_effort(request):
    jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("optimised"))
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def _no_unasked_progress(monkeypatch):
    """On a busy machine any call may last long enough to print its progress, among the output that a test reads."""
    monkeypatch.setattr("ebmjax.runtime.progress._LOG_INTERVAL", math.inf)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        quick = item.get_closest_marker("slow_except")
        if quick and not any(fnmatchcase(item.callspec.id, pattern) for pattern in quick.args):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _subprocess_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        yield


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("EBMJAX_REFERENCE_DIR")
    if not folder:
        pytest.skip("set EBMJAX_REFERENCE_DIR to the folder that holds data/ and reference/")
    return Path(folder)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def set_limits():
    """A function that changes some of the `Limits` until the test ends."""
    with contextlib.ExitStack() as scopes:
        yield lambda **changes: scopes.enter_context(changed_limits(**changes))


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli():
    """The command line, in this process."""

    def call(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
            run([str(argument) for argument in arguments])
        return Outcome(stop.value.code, out.getvalue(), err.getvalue())

    return call


@pytest.fixture(autouse=True, scope="module")
def _few_programs():
    release_programs()  # for the tests of the pure layer
