# Every target does its own set-up. `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
ARGS ?=
OLDEST_TORCH := torch==2.11.*

BIN := $(VENV)/bin
REQUIRE := PYTHON=$(PYTHON) scripts/require
CMAKE := $(BIN)/cmake -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN))/ninja --log-level=WARNING
CXX_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h' | sort)
TORCH_DIR = $(shell $(BIN)/python -c \
  'from ebbtide._adapter import find_target; print(find_target().torch_dir)')

# Each job's output comes in one piece, when it ends.
IN_PARALLEL := --no-print-directory --keep-going --output-sync=target -j
# These spend their time in child processes, so the rest of tests/*.py runs beside them.
COMMAND_TESTS := $(patsubst %,tests/test_%.py,adapter_build benchmark_harness children cli enable heap_exhaustion \
  packaging released_code run_outputs small_storages verify whole_process)
# Longest first, so that no core is left idle at the end.
SUITES := test-device test-engine test-commands test-manual
MALLOCS := libtcmalloc_minimal.so.4 libjemalloc.so.2
SYSTEMS := overlayfs xfs btrfs gvisor

# The tests start hundreds of interpreters, and each would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo bench test lint lint-python lint-format lint-tidy format test-core test-asan \
  test-tsan test-python test-engine test-commands test-manual test-stacks test-examples \
  test-device test-long test-schedules test-mutants test-torch-oldest bench-large \
  bench-simulated bench-longest bench-rivals gpu-check test-gpu-check bench-forecast test-operators test-sweeps test-further \
  test-private-use test-finetune test-systems test-toolchains test-g++-11 test-libstdc++-11 \
  test-python-3.14 core-asan core-tsan adapter clean $(SYSTEMS:%=test-on-%)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-18s %s\n", $$1, $$2 }' Makefile

demo: adapter ## Fine-tune a language model: stock, with checkpointing, and with ebbtide
	$(BIN)/python examples/demo.py $(ARGS)

bench: adapter ## Run the benchmarks; ARGS are passed on
	$(BIN)/python -m benchmarks $(ARGS)

bench-large: adapter ## Train 1B parameters in 3 GiB; needs 24 GiB of disk
	$(BIN)/python -m benchmarks --workload llama-1b $(ARGS)

bench-forecast: adapter ## Check `ebbtide plan` against real runs
	$(BIN)/python -m benchmarks.forecast $(ARGS)

bench-simulated: adapter ## Time fine-tuning jobs on an emulated H100 and 24 GB card
	$(BIN)/python -m benchmarks.accelerator --emulated $(ARGS)

bench-rivals: adapter ## Time ebbtide against gradient checkpointing in its own memory, on emulated cards
	$(BIN)/python -m benchmarks.accelerator.rivals $(ARGS)

bench-longest: adapter ## Find the longest context that fits on the emulated 24 GB card, and plot it
	$(BIN)/python -m benchmarks.accelerator.longest $(ARGS)

gpu-check: ## On a GPU, with the installed torch and no network: build, test and benchmark
	PYTHON=$(PYTHON) scripts/gpu-check $(ARGS)

test-gpu-check: adapter ## Run gpu-check's script on the emulator, posing as the hardware
	PYTHON=$(BIN)/python PYTHONPATH=tests $(BIN)/python -m simulator scripts/gpu-check --quick

# The core needs no torch, so its tests run while that is installed. Then a suite runs on each core,
# and clang-tidy takes the time in which they wait for the disk.
test: ## Run the checks that CI does
	@$(REQUIRE) python compiler googletest clang-format clang-tidy chromedriver git $(MALLOCS)
	$(MAKE) $(IN_PARALLEL) $(JOBS) adapter lint-python test-core lint-format
	$(MAKE) $(IN_PARALLEL) $$(($(JOBS) + 1)) lint-tidy $(SUITES) test-operators test-stacks \
	  test-private-use test-on-overlayfs

# A thread that spins while it waits would take its core from another suite.
test test-torch-oldest: export OMP_WAIT_POLICY := PASSIVE

# The packaging tests reuse the adapter's objects.
adapter test-python test-commands test-g++-11 test-libstdc++-11: \
  export CMAKE_CXX_COMPILER_LAUNCHER ?= $(CURDIR)/scripts/compile-once;$(CURDIR)/build/objects

test-long: test-finetune test-gpu-check test-examples test-schedules test-mutants test-sweeps test-further test-systems test-toolchains ## Run the checks that take too long for CI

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
	  xargs -P $(JOBS) -n 1 nice -n 19 clang-tidy -p build/tidy --config-file=.clang-tidy --quiet \
	    --extra-arg=-fno-caret-diagnostics

format: $(VENV)/.installed ## Reformat all Python and C++
	@$(REQUIRE) clang-format
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@echo clang-format; clang-format -i $(CXX_FILES)

test-core: test-asan test-tsan ## The C++ core's tests, under the sanitizers

# Older sanitizer runtimes crash at the address randomisation of newer kernels.
FIXED_LAYOUT = $(shell setarch -R true 2>/dev/null && echo setarch -R)

core-asan: SANITIZE := address,undefined
core-tsan: SANITIZE := thread
core-asan core-tsan: core-%: | $(BIN)/ninja
	@$(REQUIRE) compiler googletest
	$(CMAKE) -S . -B build/test-$* -DEBBTIDE_TESTS=ON -DEBBTIDE_SANITIZE=$(SANITIZE)
	$(FIXED_LAYOUT) $(BIN)/cmake --build build/test-$* -j $(JOBS)

test-asan: SELECTION := --exclude-regex '^Long\.'
# These are slow, and the program has one thread in them. The stress tests cover the engine's own.
ONE_THREAD := ^(Planner|DevicePlan|ThreeTiers|HeadroomTest)\.|EachAdamW|ALongChain|PlansTheNext
ONE_THREAD := $(ONE_THREAD)|KeepsAPlan|AStalePlan|StopsPlanningOnce
test-tsan: SELECTION := --exclude-regex '^Long\.|$(ONE_THREAD)'
test-asan test-tsan: test-%: core-%
	$(FIXED_LAYOUT) $(BIN)/ctest --test-dir build/$@ -j $(JOBS) $(SELECTION) --output-on-failure --no-tests=error

test-systems: $(SYSTEMS:%=test-on-%) ## The spill file's tests on overlayfs, XFS, btrfs and gVisor; needs root

CORE_TESTS := *BlockTest.*:SpillFile.*:ConcurrentWriteTest.*:PinnedIo.*:DiskProbe.*
PYTHON_TESTS := -m '' $(patsubst %,tests/test_%.py,any_system raw_access spill_faults swapped_memory)
# This one is in CI.
test-on-overlayfs: PYTHON_TESTS := tests/test_any_system.py \
  tests/test_raw_access.py::test_saving_after_a_fork_stays_within_the_budget
# gVisor does not say which pages are resident or changed, and keeps no peak.
test-on-gvisor: CORE_TESTS := $(CORE_TESTS)-MappedBlockTest.*:*GivesUpItsMemory*:*AdoptsForeign*:*SharedAgain*
test-on-gvisor: PYTHON_TESTS := -m '' tests/test_any_system.py \
  tests/test_whole_process.py::test_whole_mappings_are_not_counted_where_the_kernel_does_that
# Status 77 means that the machine does not permit the system, and the script has said so.
$(SYSTEMS:%=test-on-%): test-on-%: core-asan adapter
	$(FIXED_LAYOUT) scripts/on-system --cd $* $(CURDIR)/build/test-asan/tests/core/core_tests \
	  --gtest_brief=1 --gtest_filter='$(CORE_TESTS)' || [ $$? = 77 ]
	scripts/on-system $* $(BIN)/python -m pytest $(PYTHON_TESTS) $(ARGS) || [ $$? = 77 ]

test-toolchains: test-g++-11 test-libstdc++-11 test-python-3.14 ## The oldest compiler, Anaconda's libstdc++ and a new Python

# Each builds an adapter, loads it, trains with it, and passes errors through it. They have caches
# of their own, since an adapter is reused whichever compiler made it.
ADAPTER_TESTS := tests/test_training.py tests/test_budget.py
test-g++-11 test-libstdc++-11: export EBBTIDE_CACHE_DIR = $(CURDIR)/build/$@

test-g++-11: $(VENV)/.installed
	@$(REQUIRE) g++-11
	CXX=g++-11 $(BIN)/ebbtide build
	$(BIN)/python -m pytest $(ADAPTER_TESTS) $(ARGS)

test-libstdc++-11: $(VENV)/.installed | build/conda/libstdcxx-ng-11
	@$(REQUIRE) compiler
	LD_PRELOAD=$(CURDIR)/$|/lib/libstdc++.so.6 $(BIN)/python -m pytest $(ADAPTER_TESTS) $(ARGS)

test-python-3.14: $(VENV)/.installed | build/conda/python-3.14
	EBBTIDE_TEST_PYTHON=$(CURDIR)/$|/bin/python $(BIN)/python -m pytest tests/test_program.py $(ARGS)

build/conda/libstdcxx-ng-11: PACKAGE := libstdcxx-ng=11
build/conda/python-3.14: PACKAGE := python=3.14
build/conda/%:
	@$(REQUIRE) micromamba
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --override-channels --channel conda-forge \
	  $(PACKAGE) || { rm -rf $@; false; }

test-python: adapter ## pytest; ARGS are passed on
	@$(REQUIRE) chromedriver git
	$(BIN)/python -m pytest $(ARGS)

test-engine: adapter ## The part of test-python that trains in its own process
	@$(REQUIRE) chromedriver
	$(BIN)/python -m pytest $(addprefix --ignore=,$(COMMAND_TESTS)) $(ARGS)

test-commands: adapter ## The part of test-python that starts other processes
	@$(REQUIRE) git
	$(BIN)/python -m pytest $(COMMAND_TESTS) $(ARGS)

test-manual: adapter ## The manual controls
	$(BIN)/python -m pytest tests/manual $(ARGS)

test-stacks: adapter ## Callbacks, compiled code, large state and two ranks
	$(BIN)/python -m pytest tests/stacks -m "not examples and not long" $(ARGS)

test-operators: adapter ## torch's operator samples, with every storage forced out or replayed
	$(BIN)/python -m pytest tests/operators $(ARGS)

test-sweeps: export EBBTIDE_TEST_SHARE := 1
test-sweeps: test-operators ## All the samples, faults and fuzzed traces, and a soak of 2,000 steps
	$(BIN)/python -m pytest tests/test_faults_in_turn.py tests/test_heap_exhaustion.py \
	  tests/test_fuzz.py tests/test_leaks.py $(ARGS)

test-further: adapter ## The further seeds and models that `make test` leaves out
	@$(REQUIRE) $(MALLOCS)
	$(BIN)/python -m pytest -m long $(ARGS)
	$(BIN)/python -m pytest -m long tests/device $(ARGS)
	$(BIN)/python -m pytest -m long tests/manual $(ARGS)
	$(MAKE) test-asan SELECTION="--tests-regex '^Long\.'"

test-examples: adapter ## Each training stack's example, stock and under a budget
	$(BIN)/python -m pytest tests/stacks -m examples $(ARGS)

test-device: adapter ## The device suite, on the emulated CUDA
	$(BIN)/python -m pytest tests/device $(ARGS)

test-private-use: adapter ## A short device suite on a PrivateUse1 back end, as other vendors' are
	$(BIN)/python -m pytest tests/private_use $(ARGS)

test-finetune: export EBBTIDE_TEST_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
test-finetune: adapter ## Fine-tune a pretrained model on the CPU and on the emulator, and compare the bits
	$(BIN)/python -m pytest -s -m '' tests/test_finetune.py $(ARGS)
	$(BIN)/python -m pytest -s -m '' tests/device/test_device_finetune.py $(ARGS)

test-schedules: adapter ## Train on the emulator under 60 seeded schedules for each model, and 20 with a disk
	EBBTIDE_TEST_SEEDS=60 $(BIN)/python -m pytest tests/device -k seeded_schedules $(ARGS)

test-mutants: $(VENV)/.installed ## Take out each of the engine's waits, and see a test fail
	@$(REQUIRE) compiler googletest
	$(BIN)/python scripts/mutate_waits.py $(CMAKE)

test-torch-oldest: OLDEST := VENV=.venv-oldest PIN='$(OLDEST_TORCH)'
test-torch-oldest: ## pytest against the oldest supported torch, in a second environment
	@$(REQUIRE) python compiler chromedriver git
	$(MAKE) $(IN_PARALLEL) $$(($(JOBS) + 1)) $(OLDEST) $(SUITES) test-private-use

adapter: $(VENV)/.installed ## Set up the environment and compile the adapter
	@$(REQUIRE) compiler
	$(BIN)/ebbtide build

clean: ## Remove build outputs, but not the environments
	rm -rf build dist

$(BIN)/python:
	@$(REQUIRE) python
	$(PYTHON) -m venv $(VENV)

$(BIN)/ninja: | $(BIN)/python
	$(BIN)/python -m pip install cmake ninja

# Few of the installed modules are ever imported, so only those are compiled. The largest import
# comes now, since compiling would add to the memory that a test measures.
$(VENV)/.installed: pyproject.toml | $(BIN)/ninja
	$(BIN)/python -m pip install --no-compile --editable '.[test,lint]' $(if $(PIN),'$(PIN)')
	$(BIN)/python -c 'import torch._dynamo'
	@touch $@
