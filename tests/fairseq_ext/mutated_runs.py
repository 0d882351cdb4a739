"""A script: one update, validation, search and save, with each function that fused code stands in for changed."""

import copy
import itertools
import json
import logging
import sys
from pathlib import Path

from fairseq import checkpoint_utils, options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed import utils as distributed_utils
from fairseq_cli import train

from lsaccel.fairseq_ext import activate
from tests.support import mutation

PHASES = ("train_step", "valid_step", "save_checkpoint")


def main():
    parser = options.get_training_parser()
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(parser, sys.argv[1:]))
    folder, numbers = Path(cfg.checkpoint.save_dir), itertools.count()
    logging.disable(logging.CRITICAL)

    def scenario():
        cfg.checkpoint.save_dir = str(folder / str(next(numbers)))
        vars(checkpoint_utils.save_checkpoint).pop("best", None)
        distributed_utils.call_main(copy.deepcopy(cfg), train.main)

    scenario()  # some functions run only once in a process
    stock_calls = mutation.observe(scenario, "fairseq", PHASES)
    activate()
    skipped, tried = mutation.skipped_changes(None, stock_calls, scenario, "fairseq", folder)
    print(json.dumps([skipped, len(tried)]))
