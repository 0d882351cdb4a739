"""Imported once by the process from which the workers are forked, so that none of them pays for imports."""

import gc
import logging
import os

import lsaccel_startup

lsaccel_startup.install()

# Otherwise a mere `torch.cuda.is_available()` starts the driver, which then does not work in a fork.
_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_was_set = _CHECK in os.environ
os.environ.setdefault(_CHECK, "1")
logging.disable(logging.INFO)  # fairseq's advice would land among the tables
try:
    import torch._dynamo  # noqa: F401 (building any optimizer imports it)

    import fairseq_cli.train  # noqa: F401 # isort: skip (the kernel tables do without it)
finally:
    logging.disable(logging.NOTSET)
    if not _was_set:
        del os.environ[_CHECK]
    gc.freeze()
