# Each target sets up the environment that it needs. It takes Python 3.10-3.14, make and a C++ compiler.
#
#   make demo [CORPUS=DIR]   train and score a small translation model
#   make test                the whole suite: test-torch, then test-tensorflow
#   make test-install        the README's install line in a new environment, then a few updates
#   make lint                ruff and mypy
#   make clean               remove the environments and build products

SUPPORTED := import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 14))
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11 python3.10; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done)
WORKERS ?= 2

# 13 if the driver and the card can run CUDA 13, 12 for an older driver or a V100, and empty without a GPU.
ifeq ($(origin CUDA),undefined)
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F', ' 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? 13 : 12 }')
endif
# PyPI's torch is built for CUDA 12 up to 2.10, and for CUDA 13 after it. So is torchaudio, which fairseq needs.
TORCH ?= $(if $(filter 12,$(CUDA)),torch==2.10.0 torchaudio==2.10.0,torch==2.13.0)
DEMO_EXTRAS := fairseq$(CUDA:%=,cuda%)
# The tests compile every kernel, which takes CuPy and NVRTC but no GPU.
TEST_EXTRAS := fairseq,hf,cuda$(or $(CUDA),13),dev

# The path goes by environment variable, so that neither make nor the shell reads anything into it.
unexport CORPUS
demo: export DEMO_CORPUS := $(value CORPUS)

.PHONY: demo test test-torch test-tensorflow test-install lint clean python-is-supported
.NOTPARALLEL:

demo: .venv/installed-$(DEMO_EXTRAS)
	.venv/bin/lsaccel demo $${DEMO_CORPUS:+--corpus "$$DEMO_CORPUS"}

test: test-torch test-tensorflow

test-torch: .venv/installed-$(TEST_EXTRAS)
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest -q -n $(WORKERS) --dist worksteal --ignore tests/tensorflow

# TensorFlow's CUDA libraries collide with torch's, so it has an environment of its own.
test-tensorflow: .venv-tensorflow/installed
	OMP_NUM_THREADS=1 .venv-tensorflow/bin/python -m pytest -q -n $(WORKERS) --dist worksteal tests/tensorflow

test-install: python-is-supported
	PYTHON="$(PYTHON)" .ci/install-from-readme uv

lint: .venv/installed-$(TEST_EXTRAS)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

clean:
	rm -rf .venv .venv-tensorflow build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

python-is-supported:
	@"$(PYTHON)" -c '$(SUPPORTED)' 2>/dev/null || \
		{ echo 'Python 3.10 to 3.14 is needed: name one with `make PYTHON=/path/to/python`' >&2; exit 1; }

# pip 24.1 and later reject the metadata of omegaconf 2.0, which fairseq needs.
.venv/created .venv-tensorflow/created: | python-is-supported
	"$(PYTHON)" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=23,<24.1' wheel
	touch $@

.venv/installed-%: pyproject.toml setup.py lsaccel_startup.pth | .venv/created
	@echo "Installing $(TORCH) and lsaccel[$*] in .venv. The first time takes a few minutes."
	.venv/bin/python -m pip install --quiet $(TORCH:%='%') --editable '.[$*]'
	touch $@

.venv-tensorflow/installed: pyproject.toml setup.py lsaccel_startup.pth | .venv-tensorflow/created
	@echo "Installing lsaccel[neurst] in .venv-tensorflow. The first time takes a few minutes."
	.venv-tensorflow/bin/python -m pip install --quiet --editable '.[neurst]' pytest pytest-xdist
	touch $@
