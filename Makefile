PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The folders are listed too, so that deleting a file rebuilds the kernels.
SOURCES := pyproject.toml CMakeLists.txt csrc $(wildcard csrc/* csrc/*/*)
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint $(VENV)/pins.txt --editable

.PHONY: demo test browser long gpu lint
.NOTPARALLEL:

demo: $(VENV)/installed
	@mkdir -p build
	$(BIN)/python examples/draw_picture.py build/demo.png
	$(BIN)/mirada ask "Describe this picture in one sentence." build/demo.png

test: $(VENV)/installed-for-tests
	-@$(MAKE) --no-print-directory browser
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# For the playground's tests, which skip without one: a Chromium on the path, else Debian's, else Playwright's own.
browser:
	@command -v chromium-headless-shell >/dev/null || command -v chromium >/dev/null \
	  || { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq \
	    && apt-get install -qq --no-install-recommends chromium-headless-shell >/dev/null; } \
	  || $(BIN)/playwright install --only-shell chromium

long: $(VENV)/installed-with-ray
	$(BIN)/python -m pytest -m long

# Installs nothing: the script puts src on the path of the tests and engines that it starts.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py --tests

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: $(SOURCES) $(VENV)/pins.txt
	$(INSTALL) '.[all]'
	@$(BIN)/python -m compileall -q src
	@touch $@

$(VENV)/installed-for-tests: $(SOURCES) $(VENV)/pins.txt
	$(INSTALL) '.[test]'
	@$(BIN)/python -m compileall -q src
	@touch $@ $(VENV)/installed

$(VENV)/installed-with-ray: $(VENV)/installed-for-tests
	$(INSTALL) '.[ray]'
	@touch $@

# The demo takes the torch that the tests pin, so that it is downloaded once.
$(VENV)/pins.txt: pyproject.toml | $(BIN)/pip
	@grep -oE '[A-Za-z0-9_-]+==[0-9.]+' pyproject.toml > $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "Mirada needs Python 3.11 or newer, and '$(PYTHON)' is older or missing. Name one: make PYTHON=python3.12" >&2; \
	  exit 1; }
	$(PYTHON) -m venv $(VENV)
