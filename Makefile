# Every target sets up what it needs. Pass options with ARGS, as in `make bench ARGS="--workloads moe"`.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that development pins, and the pairs that `make compat` tries.
TORCH := torch==2.13.0
OLDEST := "torch==2.11.*" "jax==0.10.*"
NEWEST := "torch==2.16.*" "jax==0.12.*"
# The pair that has run on a GPU.
CUDA := "torch==2.11.*" "jax[cuda13]==0.11.*"
# From 0.11 on, jax needs this Python.
COMPAT_PYTHON ?= 3.12
# torchvision is built for one release of torch, so `make zoo` has an environment of its own.
ZOO := torch==2.14.1 torchvision==0.29.1 diffusers peft timm torch-geometric torchmetrics
QUICK_TESTS := tests/sizes tests/layout tests/record tests/replay tests/operators tests/device tests/runtime tests/torch_internals

# Most installed modules are never imported, and the others by many processes: Python compiles each on its first use.
INSTALL := install --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long lint bench bench-calls checkup compile-cuda zoo fuzz fuzz-programs fuzz-faults opinfo opinfo-to-jax lower compat compat-oldest compat-newest package clean
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/installed
	$(BIN)/python -m torch_limber.demo $(ARGS)

# With two workers, the idle OpenMP threads of one would spin on the core that the other needs.
test: lint $(VENV)/with-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 $(ARGS)

test-long: $(VENV)/with-test
	LONG_TESTS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 $(ARGS)

lint: $(VENV)/with-lint $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-calls: $(VENV)/with-bench
	$(BIN)/python -m benchmarks.calls $(ARGS)

checkup: $(VENV)/with-test
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.checkup $(ARGS)

zoo: $(VENV)-zoo/installed
	$(VENV)-zoo/bin/python -m benchmarks --workloads zoo --backends limber --steps 60 --patience 600 --cold-only \
		--chart build/zoo.svg $(ARGS)

fuzz: fuzz-programs fuzz-faults

fuzz-programs: $(VENV)/with-test
	$(BIN)/python tests/fuzz/run.py $(ARGS)

fuzz-faults: $(VENV)/with-test
	$(BIN)/python tests/faults/run.py $(ARGS)

opinfo: $(VENV)/with-test
	$(BIN)/python tests/opinfo/run.py $(ARGS)

opinfo-to-jax: $(VENV)/with-test
	PYTHONPATH=tests $(BIN)/python -m opinfo.converted $(ARGS)

lower: $(VENV)/with-test
	PYTHONPATH=tests $(BIN)/python -m accelerators.run $(ARGS)

compile-cuda: $(VENV)-cuda/installed
	PYTHONPATH=tests OMP_NUM_THREADS=1 $(VENV)-cuda/bin/python -m accelerators.compile_cuda $(ARGS)

compat: compat-oldest compat-newest

compat-oldest: RELEASES := $(OLDEST)
compat-newest: RELEASES := $(NEWEST)
compat-newest: SWEEP = OMP_NUM_THREADS=1 $(VENV)-$@/bin/python tests/opinfo/run.py database arguments -n 2
# uv finds a Python, pyenv's too, or else fetches one. It also picks the torchvision that was built for each torch.
compat-oldest compat-newest: $(VENV)/with-compat
	PYENV_VERSION=$(COMPAT_PYTHON) $(BIN)/uv venv --quiet --clear --python $(COMPAT_PYTHON) $(VENV)-$@
	$(BIN)/uv pip install --quiet --python $(VENV)-$@ $(RELEASES) torchvision --editable ".[test]"
	$(VENV)-$@/bin/python -m torch_limber.demo --steps 100
	OMP_NUM_THREADS=1 $(VENV)-$@/bin/pytest -n 2 $(QUICK_TESTS) tests/integrations tests/xla/rules/test_boxes.py $(ARGS)
	$(SWEEP)
	$(VENV)-$@/bin/python -m torch_limber

# Installs the wheel, and then the last commit through its git URL. Each runs the demo outside the checkout.
package: $(VENV)/installed
	rm -rf dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	set -e; for source in "$(CURDIR)"/dist/*.whl "git+file://$(CURDIR)"; do ( \
		away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; cd "$$away"; unset PYTHONPATH; \
		$(PYTHON) -m venv venv; \
		venv/bin/pip install --quiet $(TORCH) "$$source"; \
		test -f venv/lib/*/site-packages/torch_limber/py.typed; \
		venv/bin/python -m torch_limber.demo --steps 20; \
	); done

clean:
	rm -rf $(VENV) $(VENV)-compat-* $(VENV)-cuda $(VENV)-zoo build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip $(INSTALL) $(TORCH) --editable .
	touch $@

$(VENV)-zoo/installed: pyproject.toml Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) $(ZOO) --editable ".[bench]"
	touch $@

$(VENV)-cuda/installed: pyproject.toml | $(VENV)/with-compat
	PYENV_VERSION=$(COMPAT_PYTHON) $(BIN)/uv venv --quiet --clear --python $(COMPAT_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) $(CUDA) --editable ".[test]"
	touch $@

$(VENV)/with-%: $(VENV)/installed
	$(BIN)/pip $(INSTALL) --quiet $(TORCH) --editable ".[$*]"
	touch $@
