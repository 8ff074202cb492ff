# Every target but gpu-report makes its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv does not read pip's settings, and a folder of wheels may hold the torch for this machine.
INSTALL_IN := $(BIN)/uv pip install -q $(addprefix --find-links ,$(PIP_FIND_LINKS)) --python
INSTALL := $(INSTALL_IN) $(BIN)/python
OLD_TRITON := $(VENV)/triton-3.6
OLD_TRANSFORMERS := $(VENV)/transformers-4.57
NATIVE := $(wildcard csrc/*/* tests/gpu/shim/* tests/native/*.h tests/native/*.cpp)
PYTEST := EHAT_OLD_TRITON=$(abspath $(OLD_TRITON)) EHAT_OLD_TRANSFORMERS=$(abspath $(OLD_TRANSFORMERS)) $(BIN)/pytest
# Idle OpenMP threads must not spin while other test processes need the cores.
IN_PARALLEL := OMP_WAIT_POLICY=passive $(PYTEST) -n auto --maxprocesses 8 --dist worksteal

export PATH := $(abspath $(BIN)):$(PATH)
# Python compiles what it imports, once. The installer would compile all, and most is never used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format benchmark fuzz fuzz-avx512 fuzz-neon installs gpu-compile-all gpu-report

demo: $(VENV)/built
	$(BIN)/python -m examples.demo

test: $(VENV)/built $(OLD_TRITON) $(OLD_TRANSFORMERS)/installed
	$(IN_PARALLEL) $(ARGS)

lint: $(VENV)/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/built
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

benchmark: $(VENV)/built
	$(PYTEST) --benchmark --benchmark-quiet $(ARGS)

fuzz:
	$(MAKE) -C tests/native sanitized

fuzz-avx512:
	$(MAKE) -C tests/native emulated

fuzz-neon:
	$(MAKE) -C tests/native neon

installs: $(VENV)/built
	$(BIN)/python -m tools.installs

gpu-compile-all: $(VENV)/built $(OLD_TRITON)
	EHAT_COMPILE_ALL=1 $(IN_PARALLEL) -m gpu_compile

gpu-report:
	$(PYTHON) -m tools.gpu_report $(ARGS)

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q uv
	$(INSTALL) torch==2.13.0 -r pyproject.toml --extra dev
	touch $@

$(VENV)/built: $(VENV)/installed setup.py $(wildcard csrc/*/*)
	$(INSTALL) --no-deps --no-build-isolation --reinstall -e .
	touch $@

# The oldest supported Triton has another assembler, so the kernels are compiled with both.
$(OLD_TRITON): | $(VENV)/installed
	test "$$(uname)" != Linux || $(INSTALL) --no-deps --target $@ "triton==3.6.*"

# Exports are also served by transformers 4, which Optimum needs, in an environment of its own.
$(OLD_TRANSFORMERS)/installed: | $(VENV)/installed
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(INSTALL_IN) $(@D)/bin/python torch==2.13.0 "transformers==4.57.*" sentence-transformers \
		pillow "optimum-onnx[onnxruntime]"
	touch $@
