# Each target makes the virtual environment that it needs. VENV=PATH puts it elsewhere.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = -m pip install --quiet --disable-pip-version-check
TEST = -m pytest -q -n auto --dist worksteal
# The tests that run the examples of the manual and of --help. They start many programs, so they have their own target.
EXAMPLES = test_the_commands_run or example_in_the_docs or examples_in_the_docs or examples_in_the_help

# VENV has the oldest jax that we accept, on any Python: the corpora's tools need that one.
OLDEST_JAX = jax==0.10.2 jaxlib==0.10.2
# The newest needs a newer Python. Without NEWEST_PYTHON=PATH, one is found or installed.
NEWEST_VENV ?= $(VENV)-newest-jax
NEWEST_PYTHON ?= $$(.ci/find-python 3.13 $(abspath $(NEWEST_VENV))-python)

# Each requirement at its floor, on the oldest Python.
OLDEST_VENV ?= $(VENV)-oldest
OLDEST_PYTHON ?= $$(.ci/find-python 3.11 $(abspath $(OLDEST_VENV))-python)

# Debian's Python for AArch64, under QEMU, which is ten times slower. Every shape of kernel runs, as ELF and as Mach-O.
# Of the sample, the first case of each test function runs, and then every 13th.
AARCH64 ?= $(VENV)-aarch64
AARCH64_TEST = $(AARCH64)/python -m pytest -q -p no:cacheprovider
AARCH64_SHAPES = tests/backend/test_instruction_sets.py::test_a_narrower_level_runs \
	tests/backend/test_mach_o.py::test_every_kernel_shape_links
AARCH64_KERNELS = attention convolution fft lapack linalg nest_streams scan scatter sort thin
AARCH64_SAMPLE = $(AARCH64_KERNELS:%=tests/backend/cpu/test_%.py) tests/backend/emit \
	tests/backend/cpu/test_contraction.py::test_large_and_thin_products \
	tests/platforms/test_cpu_runs.py tests/platforms/test_random_instructions.py

# With no GPU, JAX's CUDA plugin logs an error in each process, so it is kept out of the others.
XLA_GPU_VENV ?= $(VENV)-xla-gpu

# For `conformance`: where the corpora are, and which share of each to take (every Nth module).
SHARED ?= ../shared
# Keep N odd: the forms of one program lie side by side, so an even step would always take the same form.
EVERY ?= 1
GPU_EVERY ?= $(EVERY)
CHECK = $(BIN)/python $(SHARED)/tools/check.py --every $(EVERY)
CHECK_SIM = $(BIN)/python $(SHARED)/tools/check.py --every $(GPU_EVERY) --platform cuda-sim
STRICT_SIM = HLO_TOOLS_SIM_ORDER=reverse HLO_TOOLS_SIM_RACES=on
CORPUS = $(SHARED)/corpus

DEMO = testdata/transformer_block.hlo

.PHONY: demo test test-examples test-oldest test-aarch64 aarch64 test-newest-jax newest-jax test-xla-gpu xla-gpu lint proofs conformance bench

demo: $(VENV)/.has-base
	$(BIN)/hlo-dump $(DEMO)
	$(BIN)/hlo-opt --passes=call-inliner,simplification $(DEMO) | $(BIN)/hlo-dump - | sed -n 1,2p
	$(BIN)/run-hlo-module --platform=cpu --reference_platform=interpreter $(DEMO)
	$(BIN)/run-hlo-module --platform=cuda-sim $(DEMO)
	$(BIN)/isolate-hlo --input=$(DEMO) --instruction_name=dot_general.8 --output=- | $(BIN)/run-hlo-module --platform=cpu -
	$(BIN)/run-hlo-module --platform=cpu testdata/sharded/tensor_parallel_step_shardy.hlo

# Many tests start Python. Under PYTHONDONTWRITEBYTECODE, each would compile the package again.
test: $(VENV)/.has-dev
	$(BIN)/python -m compileall -q hlo_tools
	OPENBLAS_NUM_THREADS=1 $(BIN)/python $(TEST) -k 'not ($(EXAMPLES))'

test-examples: $(VENV)/.has-dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/python $(TEST) -k '$(EXAMPLES)'

test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/python -m compileall -q hlo_tools
	OPENBLAS_NUM_THREADS=1 $(OLDEST_VENV)/bin/python $(TEST) -k 'not ($(EXAMPLES))'

test-aarch64: aarch64
	$(AARCH64_TEST) $(AARCH64_SHAPES)
	$(AARCH64_TEST) --every 13 $(AARCH64_SAMPLE)

aarch64: $(AARCH64)/.installed

test-newest-jax: newest-jax
	$(NEWEST_VENV)/bin/python -m compileall -q hlo_tools
	OPENBLAS_NUM_THREADS=1 $(NEWEST_VENV)/bin/python $(TEST) -m jax

newest-jax: $(NEWEST_VENV)/.installed
	$(NEWEST_VENV)/bin/python $(INSTALL) --upgrade jax jaxlib

test-xla-gpu: xla-gpu
	$(XLA_GPU_VENV)/bin/python $(TEST) tests/platforms/test_xla_gpu.py tests/test_docs.py -k 'test_xla_gpu or xla-gpu.md'

xla-gpu: $(XLA_GPU_VENV)/.installed

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proofs: $(VENV)/.has-dev
	$(BIN)/python -m tools.proofs.audit

conformance: $(VENV)/.has-dev
	$(BIN)/python $(SHARED)/tools/released.py
	$(BIN)/python -m tools.proofs --every $(EVERY) $(CORPUS)
	$(CHECK) text $(CORPUS)/programs
	$(CHECK) run $(CORPUS)/programs $(CORPUS)/reports --platform interpreter
	$(CHECK) run $(CORPUS)/programs $(CORPUS)/reports --platform cpu
	$(CHECK) run $(CORPUS)/ops $(CORPUS)/xla --min 99.5 --platform interpreter
	$(CHECK) run $(CORPUS)/ops $(CORPUS)/xla --min 99.5 --platform cpu
	$(CHECK) command $(CORPUS)/producers --platform interpreter
	$(CHECK) command $(CORPUS)/producers --platform cpu
	$(CHECK) run $(CORPUS)/gpu --platform interpreter
	$(CHECK) run $(CORPUS)/gpu --platform cpu
	$(CHECK_SIM) run $(CORPUS)/programs $(CORPUS)/reports
	$(STRICT_SIM) $(CHECK_SIM) run $(CORPUS)/programs $(CORPUS)/reports $(CORPUS)/sharded $(CORPUS)/gpu
	$(STRICT_SIM) $(CHECK_SIM) run $(CORPUS)/ops $(CORPUS)/xla --min 99.5
	! command -v ptxas || $(BIN)/python tools/check_ptx.py --every $(GPU_EVERY) $(SHARED)/bench
	$(BIN)/python tools/check_sectors.py --every $(GPU_EVERY) $(SHARED)/bench/core
	$(CHECK) run $(CORPUS)/sharded --platform interpreter
	$(CHECK) run $(CORPUS)/sharded --platform cpu
	$(CHECK) partition $(CORPUS)/sharded --max-ratio 1.3
	$(BIN)/python tools/measure_partitioning.py $$(ls $(CORPUS)/models/* | awk '(NR - 1) % $(EVERY) == 0')
	$(BIN)/python tools/check_backend.py --tools $(SHARED)/tools --every $(EVERY) $(CORPUS)/ops $(CORPUS)/xla
	$(BIN)/python tools/check_stablehlo.py --tools $(SHARED)/tools --every $(EVERY) $(CORPUS)/programs $(CORPUS)/sharded

bench: $(VENV)/.has-xla
	$(BIN)/run-hlo-module --platform=cpu --reference_platform=xla --benchmark $(wildcard testdata/*.hlo)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable '.[$*]' $(OLDEST_JAX)
	touch $@

$(XLA_GPU_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(XLA_GPU_VENV)
	$(XLA_GPU_VENV)/bin/python $(INSTALL) --editable '.[test,xla-gpu]' $(OLDEST_JAX) jax-cuda13-pjrt==0.10.2
	touch $@

$(OLDEST_VENV)/.installed: pyproject.toml
	python="$(OLDEST_PYTHON)" && "$$python" -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python tools/requirements.py --oldest test graph mpi cuda >$(OLDEST_VENV)/floors.txt
	$(OLDEST_VENV)/bin/python $(INSTALL) --editable . --requirement $(OLDEST_VENV)/floors.txt mpich
	touch $@

$(AARCH64)/.installed: pyproject.toml .ci/install-aarch64 | $(BIN)/python
	.ci/install-aarch64 $(AARCH64) $(BIN)/python
	touch $@

$(NEWEST_VENV)/bin/python:
	python="$(NEWEST_PYTHON)" && "$$python" -m venv $(NEWEST_VENV)

$(NEWEST_VENV)/.installed: pyproject.toml | $(NEWEST_VENV)/bin/python
	$(NEWEST_VENV)/bin/python $(INSTALL) --editable '.[test]'
	touch $@
