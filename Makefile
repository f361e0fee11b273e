# Every target does its own set-up, in .venv. It needs Python 3.11 or later, a C compiler and make.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(PATH):/usr/sbin
PYTEST := $(BIN)/python -m pytest
NATIVE := CMakeLists.txt quota/wire.py $(shell find cmake clients simulator -type f ! -name '*.pyc' \
	\( ! -name '*.py' -o -path 'clients/shim/*' \))

.PHONY: demo test test-frameworks test-slow test-rules sanitize soak bench lint clean

demo: .venv/installed
	$(BIN)/gpuquota demo

test: .venv/test
	$(PYTEST) -n auto -m "not frameworks and not slow and not soak"

test-frameworks: .venv/frameworks
	scripts/test-programs
	$(PYTEST) -n 2 -m "frameworks and not slow"

test-slow: .venv/test
	scripts/reference-driver build/reference
	$(PYTEST) -n 2 -m slow

# By folder, so that a module that no test imports counts too. Random histories do not count.
test-rules: .venv/test
	$(PYTEST) tests/quota --ignore tests/quota/test_histories.py \
		--cov=quota --cov-branch --cov-report=term-missing:skip-covered --cov-fail-under=100

sanitize: .venv/test
	scripts/sanitize

soak: .venv/test
	$(PYTEST) -m soak -s

# For example: make bench ARGS="--peer-preload /path/to/libvgpu.so"
bench: .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --config-settings cmake.define.GPUQUOTA_WERROR=ON --editable .
	touch $@

# Only an extra's requirements are installed here, which saves building the C again.
.venv/test .venv/lint .venv/frameworks .venv/bench: pyproject.toml | .venv/installed
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))\
	['project']['optional-dependencies']['$(@F)'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@

.venv/frameworks .venv/bench: | .venv/test
