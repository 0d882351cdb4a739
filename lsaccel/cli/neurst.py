"""Run NeurST on the fused kernels. It takes the arguments of neurst-run, and a stock configuration as it is.

  lsaccel neurst --config_paths train.yml,task.yml --hparams_set transformer_base --model_dir model

NeurST's Transformer, SpeechTransformer, LabelSmoothedCrossEntropy and Adam are replaced by fused ones with the same
variables. Its other models run on their own layers.
`lsaccel neurst --stock --help` lists NeurST's own options.
"""

import argparse
import sys

import lsaccel_startup
from lsaccel.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stock", action="store_true", help="run stock NeurST, repaired for today's TensorFlow")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="the arguments of neurst-run")


def run(args: argparse.Namespace) -> int:
    arguments = [word for word in args.arguments if word != "--stock"]
    if not arguments:
        raise UserError("give the arguments of neurst-run, such as --config_paths FILE; see lsaccel neurst --help")
    lsaccel_startup.install()
    from neurst.cli import run_exp

    if "--stock" not in args.arguments:
        from lsaccel.tf_ext.neurst_plugin import registry

        registry.take_over_stock_names()
    own_command_line, sys.argv = sys.argv, ["lsaccel neurst", *arguments]  # NeurST reads it in many places
    try:
        run_exp.cli_main()
    except SystemExit as finished:
        if finished.code:
            raise
    finally:
        sys.argv = own_command_line
    return 0
