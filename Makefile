# Every target does its own set-up, in .venv. It needs Python 3.11 or later, a C compiler and make.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(PATH):/usr/sbin
# Under PYTHONDONTWRITEBYTECODE, each of a test's processes would compile the package anew.
PYTEST := $(BIN)/python -m compileall -q broker cli clients quota simulator src && $(BIN)/python -m pytest
# One more than the cores, since tests spend part of their time waiting.
WORKERS ?= $(shell echo $$(($$(nproc) + 1)))
# The long tests of the rules, which only test-rules runs.
NO_LONG_RULES := --ignore tests/rules/test_faults.py --ignore tests/rules/test_records.py
NATIVE := CMakeLists.txt quota/wire.py quota/options.py quota/tree.py \
	$(shell find cmake clients simulator -type f ! -name '*.pyc' \
	\( ! -name '*.py' -o -path 'clients/shim/*' \))

# A warning stops a developer's build, but not the targets that a user runs: their compiler may be newer.
demo test wheel: WERROR ?= OFF
BUILD_FLAGS = --config-settings cmake.define.GPUQUOTA_WERROR=$(or $(WERROR),ON)

# As the first line of a recipe, each ends make with one line that says what to do.
works = $(shell { $(1); } >/dev/null 2>&1 && echo yes)
NEED_PYTHON = $(if $(call works,$(PYTHON) -c "import sys; sys.exit(sys.hexversion < 0x030b0000)"),,$(error \
	gpuquota needs Python 3.11 or later, which $(PYTHON) is not. Name one: make $(MAKECMDGOALS) PYTHON=python3.12))
NEED_COMPILER = $(if $(call works,echo 'int main(void) {}' | $(CC) -include stdio.h -xc -o /dev/null -),,$(error \
	gpuquota needs a C compiler to build. Install one (sudo apt install build-essential), or name one in CC))

.PHONY: demo wheel test programs test-frameworks test-slow test-rules sanitize soak bench lint clean
.PHONY: kubernetes-programs test-kubernetes

demo: .venv/installed
	$(BIN)/gpuquota demo

wheel: .venv/wheel
	$(NEED_COMPILER)
	PATH="$(CURDIR)/$(BIN):$$PATH" scripts/wheel $(BUILD_FLAGS)

test: .venv/test
	$(PYTEST) -n $(WORKERS) -m "not frameworks and not slow and not soak" $(NO_LONG_RULES)

programs: .venv/frameworks
	scripts/test-programs

test-frameworks: programs
	$(PYTEST) -n 2 -m "frameworks and not slow"

kubernetes-programs: .venv/kubernetes
	scripts/kubernetes-programs build/kubernetes

# The tests share one cluster, so after a failure the rest would mostly wait for it.
test-kubernetes: kubernetes-programs
	$(PYTEST) --exitfirst -m kubernetes tests/system/kubernetes

# Handed out one at a time, so that no worker is left with a long share.
test-slow: programs
	scripts/reference-driver build/reference
	$(PYTEST) -n 3 --maxschedchunk 1 -m slow $(NO_LONG_RULES)

# By folder, so that a module that no test imports counts too. Random histories do not count.
test-rules: .venv/test
	$(PYTEST) -n 2 tests/rules --ignore tests/rules/test_histories.py --ignore tests/rules/test_parsers.py \
		--cov=quota --cov-branch --cov-report=term-missing:skip-covered --cov-fail-under=100

sanitize: .venv/test
	scripts/sanitize

soak: .venv/test
	$(PYTEST) -m soak -s

# For example: make bench ARGS="--peer-preload /path/to/libvgpu.so"
bench: .venv/bench .venv/frameworks
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv build dist

$(BIN)/pip:
	$(NEED_PYTHON)$(NEED_COMPILER)
	scripts/environment $(PYTHON) .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(NEED_COMPILER)
	$(BIN)/python -m pip install --quiet $(BUILD_FLAGS) --editable .
	touch $@

# Only an extra's requirements are installed here, which saves building the C again.
.venv/test .venv/lint .venv/frameworks .venv/bench .venv/wheel .venv/kubernetes: pyproject.toml | $(BIN)/pip
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))\
	['project']['optional-dependencies']['$(@F)'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@

.venv/test .venv/lint: | .venv/installed
.venv/frameworks .venv/bench .venv/kubernetes: | .venv/test
