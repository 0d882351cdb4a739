"""Train a translation model on a data folder, on the fused kernels.

Without --arch, this chooses the model and the recipe from the data and the card, prints them as fairseq-train's
flags, and shows its progress. Any flag that you give takes the place of its choice.
With --arch it is `fairseq-train --user-dir lsaccel`, but leaves --user-dir free for your own code.

examples:
  lsaccel train data-bin
  lsaccel train data-bin --max-update 20000 --dropout 0.2 --save-dir longer
  lsaccel train medical-bin --finetune-from-model checkpoints/checkpoint_best.pt --save-dir medical
  lsaccel train data-bin --user-dir my_models --arch transformer --optimizer adam \\
      --criterion label_smoothed_cross_entropy --max-tokens 4096 --fp16
"""

import argparse
import contextlib
import functools
import logging
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

from lsaccel.cli.train_mistakes import as_user_errors, check_flags
from lsaccel.errors import UserError

_REPORTED = 78  # a spawned worker's exit status once it has printed a user's mistake


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        metavar="ARGS",
        help="fairseq-train's arguments; `lsaccel train DATA --help` lists them",
    )


def run(args: argparse.Namespace) -> int:
    logging.getLogger("fairseq.tasks.text_to_speech").setLevel(logging.WARNING)  # it asks for tensorboardX on import
    import fairseq_cli.train
    from torch.multiprocessing import ProcessExitedException

    from lsaccel.cli.train_progress import summing_up
    from lsaccel.cli.train_recipe import choose
    from lsaccel.fairseq_ext import activate

    activate()
    choice = choose(args.arguments)
    words = [*args.arguments, *choice.words]
    is_first = os.environ.get("RANK", "0") == "0"  # torchrun starts this command for each rank
    if choice.words and is_first:
        print(f"Training with these flags. Give any of them to change it:\n  lsaccel train {shlex.join(words)}")
        sys.stdout.flush()
    distributed = fairseq_cli.train.distributed_utils
    stock_launch, own_argv = distributed.call_main, sys.argv

    def launch(cfg: Any, main: Callable[..., None], **options: Any) -> None:
        check_flags(cfg)
        with summing_up(cfg) if choice.shows_progress and is_first else contextlib.nullcontext():
            stock_launch(cfg, functools.partial(_train_in_worker, main, os.getpid(), choice.shows_progress), **options)

    distributed.call_main, sys.argv = launch, ["lsaccel train", *words]
    try:
        with as_user_errors():
            fairseq_cli.train.cli_main()
    except ProcessExitedException as error:
        if error.exit_code != _REPORTED:
            raise
        return 1
    finally:
        distributed.call_main, sys.argv = stock_launch, own_argv
    return 0


def _train_in_worker(main: Callable[..., None], launcher: int, shows_progress: bool, cfg: Any, **options: Any) -> None:
    """A spawned worker is a new interpreter, which knows only the user's own --user-dir."""
    from lsaccel.cli.train_progress import show_progress
    from lsaccel.fairseq_ext import activate

    activate()
    if shows_progress and cfg.distributed_training.distributed_rank == 0:
        show_progress(cfg)
    try:
        with as_user_errors():
            main(cfg, **options)
    except (UserError, FileNotFoundError, NotADirectoryError, PermissionError) as error:
        if os.getpid() == launcher:
            raise
        # Raised, it would reach the launcher as the text of a traceback.
        print(f"lsaccel train: error: {error}", file=sys.stderr, flush=True)
        sys.exit(_REPORTED)
