# Each target sets up the environment that it needs. It takes Python 3.10-3.14, make and a C++ compiler.
#
#   make demo [CORPUS=DIR]   train and score a small translation model
#   make test                the test suite: test-torch, then test-tensorflow
#   make test-cards          compile every kernel for every supported card
#   make test-install        each documented install line in a new environment, then a few updates
#   make lint                ruff and mypy
#   make lock [UPGRADE=1]    bring locks/ in step with pyproject.toml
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
LOCK := locks/cuda$(or $(CUDA),13).txt
DEMO_EXTRAS := fairseq$(CUDA:%=,cuda%)
# The tests compile kernels, which takes CuPy and NVRTC but no GPU.
TEST_EXTRAS := fairseq,hf,cuda$(or $(CUDA),13),dev

# The path goes by environment variable, so that neither make nor the shell reads anything into it.
unexport CORPUS
demo: export DEMO_CORPUS := $(value CORPUS)

.PHONY: demo test test-torch test-tensorflow test-cards test-install lint lock clean python-is-supported
.NOTPARALLEL:

demo: .venv/installed-$(DEMO_EXTRAS)
	.venv/bin/lsaccel demo $${DEMO_CORPUS:+--corpus "$$DEMO_CORPUS"}

test: test-torch test-tensorflow

test-torch: .venv/installed-$(TEST_EXTRAS) .venv/has-deepspeed
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest -q -n $(WORKERS) --dist worksteal --ignore tests/tf_ext -m 'not cards'

# TensorFlow's CUDA libraries collide with torch's, so it has an environment of its own.
test-tensorflow: .venv-tensorflow/installed
	OMP_NUM_THREADS=1 .venv-tensorflow/bin/python -m pytest -q -n $(WORKERS) --dist worksteal tests/tf_ext

test-cards: .venv/installed-$(TEST_EXTRAS)
	.venv/bin/python -m pytest -q -n $(WORKERS) --dist worksteal tests/cuda tests/diagnosis -m cards

test-install: python-is-supported
	PYTHON="$(PYTHON)" .ci/install-as-documented clone wheel git

lint: .venv/installed-$(TEST_EXTRAS)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

clean:
	rm -rf .venv .venv-tensorflow build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

python-is-supported:
	@"$(PYTHON)" -c '$(SUPPORTED)' 2>/dev/null || \
		{ echo 'Python 3.10 to 3.14 is needed: name one with `make PYTHON=/path/to/python`' >&2; exit 1; }

# Versions stay as they are unless pyproject.toml rules them out, or UPGRADE is set. torch is chosen here: PyPI's is built
# for CUDA 12 up to 2.10, and so is torchaudio, which fairseq needs.
COMPILE = .venv/bin/uv pip compile pyproject.toml --quiet --universal --python-version 3.10 --no-annotate \
	--custom-compile-command 'make lock' $(if $(UPGRADE),--upgrade)
WITH_TORCH := --extra fairseq --extra hf --extra dev --group deepspeed-tests --constraints -

lock: .venv/has-uv
	echo torch==2.13.0 | $(COMPILE) $(WITH_TORCH) --extra cuda13 --output-file locks/cuda13.txt
	printf '%s\n' torch==2.10.0 torchaudio==2.10.0 | $(COMPILE) $(WITH_TORCH) --extra cuda12 --output-file locks/cuda12.txt
	$(COMPILE) --extra neurst --group tensorflow-tests --output-file locks/tensorflow.txt

# uv is locked like everything else. It also gets the folder of wheels, if any, that pip is told to look in.
INSTALL = $(@D)/bin/uv pip install --quiet --python $(@D) --compile-bytecode $(PIP_FIND_LINKS:%=--find-links %)
BUILD_FILES := pyproject.toml setup.py lsaccel_startup.pth

.venv/has-uv .venv-tensorflow/has-uv: | python-is-supported
	"$(PYTHON)" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint $(LOCK) uv
	touch $@

.venv/installed-%: $(BUILD_FILES) $(LOCK) | .venv/has-uv
	@echo "Installing lsaccel[$*] in .venv. The first time takes a few minutes."
	$(INSTALL) --constraints $(LOCK) --editable '.[$*]'
	touch $@

.venv/has-deepspeed: pyproject.toml $(LOCK) | .venv/has-uv
	$(INSTALL) --constraints $(LOCK) --no-deps --target .venv/deepspeed --group deepspeed-tests
	touch $@

.venv-tensorflow/installed: $(BUILD_FILES) locks/tensorflow.txt | .venv-tensorflow/has-uv
	@echo "Installing lsaccel[neurst] in .venv-tensorflow. The first time takes a few minutes."
	$(INSTALL) --constraints locks/tensorflow.txt --editable '.[neurst]' --group tensorflow-tests
	touch $@
