"""Fails unless torch, CuPy, NVRTC and NVIDIA's bindings are all for one major version of CUDA. It needs no GPU."""

import sys
from importlib.metadata import version

import torch

from lsaccel.cuda.toolchain import find_toolchain

if torch.version.cuda is None:
    sys.exit(f"torch {torch.__version__} is built without CUDA.")
toolchain = find_toolchain(torch.version.cuda)  # refuses a CuPy or an NVRTC for another CUDA
bindings = version("cuda-bindings")
print(
    f"torch {torch.__version__} for CUDA {torch.version.cuda}, CuPy {toolchain.cupy_version}, "
    f"NVRTC {'.'.join(map(str, toolchain.nvrtc_version))}, cuda-bindings {bindings}"
)
if bindings.split(".")[0] != torch.version.cuda.split(".")[0]:
    sys.exit("cuda-bindings is for another CUDA than torch.")
