"""The first import of the process from which the workers are forked."""

import os
import sys

import lsaccel_startup

lsaccel_startup.install()
# Otherwise a mere `torch.cuda.is_available()` starts the driver, which then does not work in a fork.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # as under torchrun, since the workers share the cores
os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # fairseq's advice would land among the tables

import torch._dynamo  # noqa: E402, F401 (building any optimizer imports it)
