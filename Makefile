# Every target does its own set-up. `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
ARGS ?=
OLDEST_TORCH := torch==2.11.*

BIN := $(VENV)/bin
REQUIRE := PYTHON=$(PYTHON) scripts/require
CMAKE := $(BIN)/cmake -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN))/ninja --log-level=WARNING
CXX_FILES = $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h' | sort)
TORCH_DIR = $(shell $(BIN)/python -c \
  'from ebbtide._adapter import find_target; print(find_target().torch_dir)')

# Each build already uses every core.
.NOTPARALLEL:
.PHONY: help demo bench test lint lint-python lint-format lint-tidy format test-core test-asan \
  test-tsan test-python test-manual test-stacks test-examples test-device test-long \
  test-suites test-schedules test-mutants test-torch-oldest bench-large bench-simulated gpu-check \
  bench-forecast test-operators test-sweeps adapter clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-18s %s\n", $$1, $$2 }' Makefile

demo: adapter ## Fine-tune a small model, stock and then in a fraction of the memory
	$(BIN)/python examples/demo.py $(ARGS)

bench: $(VENV)/.installed-bench adapter ## Run the benchmarks; ARGS are passed on
	$(BIN)/python -m benchmarks $(ARGS)

bench-large: adapter ## Train 1B parameters in 3 GiB; needs 24 GiB of disk
	$(BIN)/python -m benchmarks.large $(ARGS)

bench-forecast: adapter ## Check `ebbtide plan` against real runs, and time `ebbtide report`
	$(BIN)/python -m benchmarks.forecast $(ARGS)

bench-simulated: adapter ## Time fine-tuning jobs on an emulated H100 and 24 GB card
	$(BIN)/python -m benchmarks.accelerator --emulated $(ARGS)

gpu-check: ## On a GPU, with the installed torch and no network: build, test and benchmark
	PYTHON=$(PYTHON) scripts/gpu-check $(ARGS)

.PHONY: test-gpu-check
test-gpu-check: adapter ## Run gpu-check's script on the emulator, posing as the hardware
	PYTHON=$(BIN)/python PYTHONPATH=tests $(BIN)/python -m simulator scripts/gpu-check --quick

test: lint test-core test-suites ## Run the checks that CI does

# The device suite has one thread and a virtual clock, and the operators' samples are tiny, so these
# run beside the others.
test-suites: export OMP_WAIT_POLICY := PASSIVE
test-suites: adapter
	$(MAKE) test-device test-operators >build/test-device.log 2>&1 & device=$$!; \
	  $(MAKE) --keep-going test-python test-manual test-stacks; others=$$?; \
	  wait $$device; status=$$?; cat build/test-device.log; exit $$((status || others))

test-long: test-gpu-check test-examples test-schedules test-mutants test-sweeps ## Run the checks that take too long for CI

lint: lint-python lint-format lint-tidy ## ruff, mypy, clang-format and clang-tidy

lint-python: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-format:
	@$(REQUIRE) clang-format
	@echo clang-format; clang-format --dry-run --Werror $(CXX_FILES)

lint-tidy: $(VENV)/.installed
	@$(REQUIRE) compiler googletest clang-tidy
	$(CMAKE) -S . -B build/tidy -DEBBTIDE_TESTS=ON -DEBBTIDE_TORCH_DIR=$(TORCH_DIR) \
	  -DPython_EXECUTABLE=$(abspath $(BIN))/python
	@echo clang-tidy; find build/tidy -name 'unity_*.cxx' | sort -r | \
	  xargs -P $(JOBS) -n 1 clang-tidy -p build/tidy --config-file=.clang-tidy --quiet \
	    --extra-arg=-fno-caret-diagnostics

format: $(VENV)/.installed ## Reformat all Python and C++
	@$(REQUIRE) clang-format
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@echo clang-format; clang-format -i $(CXX_FILES)

test-core: test-asan test-tsan ## The C++ core's tests, under the sanitizers

test-asan: SANITIZE := address,undefined
test-tsan: SANITIZE := thread
# The planner's tests are slow, and start no thread.
test-tsan: SELECTION := --exclude-regex '^(Planner|DevicePlan|ThreeTiers)\.|EachAdamW'
# Older sanitizer runtimes crash at the address randomisation of newer kernels.
test-asan test-tsan: FIXED_LAYOUT = $(shell setarch -R true 2>/dev/null && echo setarch -R)
test-asan test-tsan: $(VENV)/.installed
	@$(REQUIRE) compiler googletest
	$(CMAKE) -S . -B build/$@ -DEBBTIDE_TESTS=ON -DEBBTIDE_SANITIZE=$(SANITIZE)
	$(FIXED_LAYOUT) $(BIN)/cmake --build build/$@ -j $(JOBS)
	$(FIXED_LAYOUT) $(BIN)/ctest --test-dir build/$@ -j $(JOBS) $(SELECTION) --output-on-failure --no-tests=error

test-python: adapter ## pytest; ARGS are passed on
	@$(REQUIRE) chromedriver
	$(BIN)/python -m pytest $(ARGS)

test-manual: adapter ## The manual controls
	$(BIN)/python -m pytest tests/manual $(ARGS)

test-stacks: adapter ## Callbacks, compiled code and large state
	$(BIN)/python -m pytest tests/stacks -m "not examples" $(ARGS)

test-operators: adapter ## torch's operator samples, with every storage forced out or replayed
	$(BIN)/python -m pytest tests/operators $(ARGS)

test-sweeps: export EBBTIDE_TEST_SHARE := 1
test-sweeps: test-operators ## All the samples, faults and fuzzed traces, and a soak of 2,000 steps
	$(BIN)/python -m pytest tests/test_faults_in_turn.py tests/test_heap_exhaustion.py \
	  tests/test_fuzz.py tests/test_leaks.py $(ARGS)

test-examples: adapter ## Each training stack's example, stock and under a budget
	$(BIN)/python -m pytest tests/stacks -m examples $(ARGS)

test-device: adapter ## The device suite, on the simulator
	$(BIN)/python -m pytest tests/device $(ARGS)

test-schedules: adapter ## Train on the simulator under 100 seeded schedules for each model and host
	EBBTIDE_TEST_SEEDS=100 $(BIN)/python -m pytest tests/device -k seeded_schedules $(ARGS)

test-mutants: $(VENV)/.installed ## Take out each of the engine's waits, and see a test fail
	@$(REQUIRE) compiler googletest
	$(BIN)/python scripts/mutate_waits.py $(CMAKE)

test-torch-oldest: ## pytest against the oldest supported torch, in a second environment
	$(MAKE) test-python test-manual test-device VENV=.venv-oldest PIN='$(OLDEST_TORCH)'

adapter: $(VENV)/.installed ## Set up the environment and compile the adapter
	@$(REQUIRE) compiler
	$(BIN)/ebbtide build

clean: ## Remove build outputs, but not the environments
	rm -rf build dist

$(BIN)/python:
	@$(REQUIRE) python
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[test,lint]' $(if $(PIN),'$(PIN)')
	@touch $@

$(VENV)/.installed-bench: $(VENV)/.installed
	$(BIN)/python -m pip install --editable '.[bench]' $(if $(PIN),'$(PIN)')
	@touch $@
