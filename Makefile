PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The latest Python that runs, from the PATH or pyenv. Each JAX release needs a recent one.
NEWEST_PYTHON ?= $(shell for python in $(PYTHON) python3.12 python3.13 python3.14 "$$(pyenv root 2>/dev/null)"/versions/3.1[2-4].*[0-9]/bin/python; \
	do "$$python" -c 'import ensurepip, sys; print(sys.hexversion, sys.executable)' 2>/dev/null; done | sort -n | tail -n 1 | cut -d ' ' -f 2-)

.PHONY: demo test test-slow lowest newest wheel notebooks lint bench clean

demo: $(VENV)/.has-base
	$(BIN)/ebmjax demo

test: $(VENV)/.has-test
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(VENV)/.has-test
	$(BIN)/pytest -n 2 --dist loadfile -m slow

# Each dependency at the lowest version that pyproject.toml allows.
lowest:
	@set -e; scratch="$$(mktemp -d)"; trap 'rm -rf "$$scratch"' EXIT; bin="$$scratch/venv/bin"; \
	$(PYTHON) -m venv "$$scratch/venv"; \
	"$$bin/pip" install --quiet uv; \
	"$$bin/uv" pip install --quiet --python "$$bin/python" --resolution lowest-direct --only-binary :all: \
		--requirements pyproject.toml --extra sklearn 'pytest>=8' 'pytest-timeout>=2.3'; \
	"$$bin/python" -m pytest -q -p no:cacheprovider -W ignore::DeprecationWarning tests/test_smoke.py \
		tests/test_promises.py::test_the_public_surface_is_the_pinned_one

# The code that reads JAX's traces, on the newest JAX that can be installed.
newest:
	@set -e; scratch="$$(mktemp -d)"; trap 'rm -rf "$$scratch"' EXIT; bin="$$scratch/venv/bin"; \
	"$(NEWEST_PYTHON)" -m venv "$$scratch/venv"; \
	"$$bin/pip" install --quiet uv; \
	"$$bin/uv" pip install --quiet --python "$$bin/python" --only-binary :all: \
		--requirements pyproject.toml equinox flax 'pytest>=8' pytest-timeout pytest-xdist; \
	"$$bin/python" -c 'import jax, platform; print("JAX", jax.__version__, "on Python", platform.python_version())'; \
	"$$bin/python" -m pytest -q -p no:cacheprovider -n 2 --dist loadfile -m "not slow" \
		tests/models/test_structure*.py tests/models/test_factors.py tests/sampling/test_kernels.py \
		tests/models/test_stale.py tests/models/test_callbacks.py

wheel:
	@set -e; scratch="$$(mktemp -d)"; trap 'rm -rf "$$scratch"' EXIT; rm -rf build; \
	$(PYTHON) -m venv "$$scratch/venv"; \
	"$$scratch/venv/bin/pip" wheel --quiet --no-deps --wheel-dir "$$scratch" .; \
	"$$scratch/venv/bin/pip" install --quiet "$$scratch"/*.whl; \
	cd "$$scratch" && venv/bin/python -P "$(CURDIR)/tests/wheel.py" >/dev/null; \
	mkdir -p "$(CURDIR)/dist"; cp *.whl "$(CURDIR)/dist"; ls "$(CURDIR)"/dist/*.whl

notebooks: $(VENV)/.has-notebooks
	ls notebooks/*.ipynb | PATH="$(abspath $(BIN)):$$PATH" xargs -P 2 -n 1 $(BIN)/python notebooks/run.py $(SAVE)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/.has-base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "ebmjax needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.has-%: $(VENV)/.has-base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
