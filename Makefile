PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lowest wheel notebooks lint bench clean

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
