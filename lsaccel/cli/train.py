"""Run fairseq-train with the fused model, criterion and optimizer.

This is `fairseq-train --user-dir lsaccel`, but leaves --user-dir free for your own code.

example:
  lsaccel train data-bin --user-dir my_models --arch transformer --optimizer adam \\
      --criterion label_smoothed_cross_entropy --max-tokens 4096 --fp16
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        metavar="ARGS",
        help="fairseq-train's arguments; `lsaccel train DATA --help` lists them",
    )


def run(args: argparse.Namespace) -> int:
    import fairseq_cli.train

    from lsaccel.fairseq_ext import activate

    activate()
    distributed = fairseq_cli.train.distributed_utils
    stock_launch, own_argv = distributed.call_main, sys.argv

    def launch(cfg: Any, main: Callable[..., None], **options: Any) -> None:
        stock_launch(cfg, functools.partial(_train_in_worker, main), **options)

    distributed.call_main, sys.argv = launch, ["lsaccel train", *args.arguments]
    try:
        fairseq_cli.train.cli_main()
    finally:
        distributed.call_main, sys.argv = stock_launch, own_argv
    return 0


def _train_in_worker(main: Callable[..., None], cfg: Any, **options: Any) -> None:
    """A spawned worker is a new interpreter, which knows only the user's own --user-dir."""
    from lsaccel.fairseq_ext import activate

    activate()
    main(cfg, **options)
