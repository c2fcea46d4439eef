PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
READY := $(VENV)/.nodulenet-installed
# One thread for each of two test processes is faster than two threads for one.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: install demo wheel test test-slow test-model test-release test-all test-oldest lint bench docs

install: $(READY)

# Without build isolation, pip builds against the torch that is installed, and downloads no second one.
$(READY): pyproject.toml setup.py $(wildcard csrc/*.cpp csrc/*/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" "setuptools>=77"
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[dev]"
	$(BIN)/python -m compileall -q nodulenet
	touch $@

demo: $(READY)
	$(BIN)/nodulenet demo -o out/demo

# setup.py lets a failed build pass, which a wheel for others must not.
wheel: $(READY)
	rm -rf build/lib.* dist/nodulenet-*.whl
	$(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .
	$(BIN)/python -m zipfile --list dist/nodulenet-*.whl | grep libnodulenet_cpu.so \
		|| { rm dist/nodulenet-*.whl; echo "The operators did not compile, so there is no wheel." >&2; exit 1; }

test: $(READY)
	$(PYTEST) -m "not (slow or acceptance or release)"

test-slow: $(READY)
	$(PYTEST) -m "slow and not (acceptance or release)"

test-model: $(READY)
	$(PYTEST) -m "acceptance and not release"

test-release: $(READY)
	$(PYTEST) -m release

test-all: $(READY)
	$(PYTEST)

# uv can resolve every dependency to its lowest version. Give it a Python 3.10 as OLDEST_PYTHON if it finds none.
OLDEST_PYTHON ?= 3.10
test-oldest: $(READY)
	$(BIN)/python -m pip install --quiet uv
	rm -rf build/oldest && mkdir -p build/oldest
	git ls-files --cached --others --exclude-standard | tar -cf - -T - | tar -xf - -C build/oldest
	$(BIN)/uv venv --quiet --python $(OLDEST_PYTHON) build/oldest/.venv
	cd build/oldest && export VIRTUAL_ENV=$$PWD/.venv && uv="$(abspath $(BIN))/uv pip install --quiet" \
		&& $$uv --resolution lowest-direct -r pyproject.toml --extra dicom --extra onnx --extra serve --extra tensorboard \
		&& $$uv "setuptools>=77" pytest pytest-xdist grimp hypothesis httpx dcmqi playwright && $$uv --no-build-isolation --no-deps --editable . \
		&& NODULENET_TEST_DATA=$${NODULENET_TEST_DATA:-$(abspath ../shared/data)} OMP_NUM_THREADS=1 \
		.venv/bin/python -m pytest -n 2 -m "not (slow or release) or lowest_versions"

# make bench SCAN=ct/ AGAINST=../other-checkout. Both are optional.
bench: $(READY)
	$(BIN)/python scripts/benchmarks/predict.py $(SCAN) $(if $(AGAINST),--against $(AGAINST))

docs: $(READY)
	$(BIN)/mkdocs build

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

include scripts/recipe/model.mk
