PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-cuda lint docs benchmark paper notebooks images

demo: .venv/has-pictures
	$(BIN)/piper demo

test: lint
	$(BIN)/python -m compileall -q piper frontends runtime profiling viz  # for each worker's start
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# On a CUDA build of torch over the null GPU. It needs Linux and g++, and no GPU.
CUDA_TORCH ?= 2.14.1
CUDA_VENV := .venv-cuda-$(CUDA_TORCH)
test-cuda: $(CUDA_VENV)/ready
	$(CUDA_VENV)/bin/python -m nullgpu -m pytest -m "" tests/gpu tests/workers/test_lent_buffers.py

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Always from scratch: a page that has not changed may link to a heading that has.
docs: .venv/has-docs
	rm -rf build/docs
	$(BIN)/python -m sphinx -M html . build/docs --conf-dir docs --fail-on-warning --quiet
	@echo "Open build/docs/html/index.html"

benchmark: .venv/has-dev
	$(BIN)/python benchmarks/step_time.py
	$(BIN)/python benchmarks/start_up.py
	$(BIN)/python benchmarks/jax_step_time.py
	$(BIN)/python benchmarks/largest_batch.py

PAPER := dualpipe_v_figure streams pipelines zero_memory zero_parity scaling zero_bubble_table dualpipe_table
# A script needs at most 4 GB. All take a folder, --only, --device and --run-link, which may go in ARGS.
JOBS ?= $(shell awk '/MemAvailable/ {n = int($$2 / 4e6)} END {print (n > 1 ? n : 1)}' /proc/meminfo)
paper: .venv/has-pictures
	printf '%s\n' $(PAPER) | xargs -P $(or $(JOBS),1) -I NAME $(BIN)/python examples/paper/NAME.py $(ARGS)

notebooks: .venv/has-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" python examples/notebooks/execute.py

images: .venv/has-dev
	$(BIN)/piper profile dense --pp 2 --microbatches 8 --schedule zero_bubble --device cpu --out docs/images/comparison.svg
	$(BIN)/piper simulate synthetic --pp 4 --microbatches 10 --schedule dualpipe_v --out docs/images/dualpipe_v.svg
	$(BIN)/piper plan synthetic --layers 2 --pp 2 --dp 2 --microbatches 2 --out docs/images/graph.png
	$(BIN)/piper plan synthetic --layers 32 --pp 4 --dp 2 --zero 3 --microbatches 16 --out docs/images/overview.png
	$(BIN)/python docs/images/charts.py
	$(BIN)/python -m examples.gallery

# Installs Piper with one extra, at the pinned versions.
.venv/has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch==2.13.0
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

# The same versions, but for torch, whose wheel for Linux brings CUDA 13, cuBLAS and NCCL.
$(CUDA_VENV)/ready: pyproject.toml constraints.txt
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	grep -v '^torch==' constraints.txt > $(CUDA_VENV)/constraints.txt
	$(CUDA_VENV)/bin/python -m pip install --quiet --constraint $(CUDA_VENV)/constraints.txt \
		torch==$(CUDA_TORCH) 'jax[cuda13]' nvidia-cuda-cccl pytest --editable '.[jax,pictures,transformers]'
	touch $@
