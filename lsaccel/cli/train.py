"""Run fairseq-train with the fused model, criterion and optimizer.

This is `fairseq-train --user-dir lsaccel`, but leaves --user-dir free for your own code.

example:
  lsaccel train data-bin --user-dir my_models --arch transformer --optimizer adam \\
      --criterion label_smoothed_cross_entropy --max-tokens 4096 --fp16
"""

import argparse
import functools
import os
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
    import fairseq_cli.train
    from torch.multiprocessing import ProcessExitedException

    from lsaccel.fairseq_ext import activate

    activate()
    distributed = fairseq_cli.train.distributed_utils
    stock_launch, own_argv = distributed.call_main, sys.argv

    def launch(cfg: Any, main: Callable[..., None], **options: Any) -> None:
        check_flags(cfg)
        stock_launch(cfg, functools.partial(_train_in_worker, main, os.getpid()), **options)

    distributed.call_main, sys.argv = launch, ["lsaccel train", *args.arguments]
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


def _train_in_worker(main: Callable[..., None], launcher: int, cfg: Any, **options: Any) -> None:
    """A spawned worker is a new interpreter, which knows only the user's own --user-dir."""
    from lsaccel.fairseq_ext import activate

    activate()
    if os.getpid() == launcher:
        main(cfg, **options)
        return
    try:
        with as_user_errors():
            main(cfg, **options)
    except (UserError, FileNotFoundError, NotADirectoryError, PermissionError) as error:
        # Raised, it would reach the launcher as the text of a traceback.
        print(f"lsaccel train: error: {error}", file=sys.stderr, flush=True)
        sys.exit(_REPORTED)
