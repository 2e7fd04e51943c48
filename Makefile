# Each target sets up its own virtual environment in .venv.
WINDOWS := $(filter Windows_NT,$(OS))
PYTHON ?= $(if $(WINDOWS),python,python3)
# Pin or redirect PyTorch here, such as TORCH="torch==2.13.0".
TORCH ?= torch
BIN := .venv/$(if $(WINDOWS),Scripts,bin)
GPU_TESTS := tests/gpu tests/fused tests/kernels tests/metrics/test_kernel.py tests/tracing/test_discovery.py tests/regularizer/test_regularizer.py tests/trainer/test_setups.py

.PHONY: demo test lint docs bench gpu-check

demo: .venv/has-demo
	$(BIN)/python -m examples.demo $(ARGS)

test: .venv/has-dev .venv/has-peers
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/has-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

bench: .venv/has-bench
	$(BIN)/python -m benchmarks.speed.kernels $(ARGS)

# Everything that needs a GPU, sized for 16 GB and ten minutes.
# Where all is installed already: make gpu-check BIN=/path/to/bin -o .venv/has-dev
gpu-check: .venv/has-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	$(BIN)/python -m pytest -n 2 --dist loadfile --ignore tests/kernels/test_native.py $(GPU_TESTS) $(ARGS)
	$(BIN)/python -m benchmarks.speed.kernels --quick --seconds 2
	$(BIN)/python -m benchmarks.speed.steps --quick --seconds 2 --mlp 784-10-10-10-10-10:relu:1000 --mlp 1024-1024-1024-1024-1024:gelu:16384

.venv/has-torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

.venv/has-peers: benchmarks/speed/fisher_peers.txt .venv/has-torch
	$(BIN)/pip install --quiet --no-deps --requirement $<
	touch $@

.venv/has-demo .venv/has-bench .venv/has-dev: .venv/has-%: pyproject.toml .venv/has-torch
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
