"""Turn a checkpoint into one that stock fairseq, without lsaccel, loads and resumes from.

The result has stock's names for the model, criterion and optimizer, and the optimizer's state in stock's order.
It lacks what only lsaccel stores (fp32 master weights and the loss scaler's counters), so keep the original
to resume exactly.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", type=Path, help="a checkpoint that was trained with lsaccel")
    parser.add_argument("destination", metavar="OUT", type=Path, help="the file to write")
    parser.add_argument(
        "--weight-copies",
        action=argparse.BooleanOptionalAction,
        help="whether the fairseq that will resume keeps unused weight copies in its encoder layers: 0.12.2 from "
        "PyPI does, its git version does not (default: as the fairseq that is installed here)",
    )


def run(args: argparse.Namespace) -> int:
    import lsaccel_startup

    args.source.open("rb").close()  # report a wrong path before the slow imports
    lsaccel_startup.install()
    from lsaccel.fairseq_ext.checkpoint.export import export_checkpoint

    checkpoint = export_checkpoint(args.source, args.destination, args.weight_copies)
    resumable = checkpoint.get("last_optimizer_state") is not None
    print(f"Wrote {args.destination}{'' if resumable else ', without optimizer state: the input has none'}.")
    return 0
