"""Write a model for use without lsaccel: for transformers, for CTranslate2, or for fairseq itself.

For fairseq it is a checkpoint to resume from, or a self-contained folder. Several checkpoints are averaged.
Only the original resumes exactly, so keep it.

examples:
  lsaccel export checkpoints my-model --format transformers
  lsaccel export checkpoints my-model --format ctranslate2
  lsaccel export checkpoints/checkpoint_last.pt stock.pt
  lsaccel export checkpoints my-model --folder
  lsaccel export checkpoints/checkpoint{26..30}.pt average.pt
"""

import argparse
import contextlib
import importlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from lsaccel.errors import UserError
from lsaccel.text.locating import DATA_FILES, find_checkpoint, find_data_folder

if TYPE_CHECKING:
    from lsaccel.fairseq_ext.checkpoint.format import State

_CONVERTERS = {"transformers": "to_transformers", "ctranslate2": "to_ctranslate2"}
# What fairseq calls the checkpoints of a run: checkpoint3.pt, checkpoint_2_900.pt, checkpoint.best_bleu_31.25.pt.
_SAVED_BY_TRAINING = re.compile(r"checkpoint(_last|_best|\d+|_\d+_\d+|\.best_.+)\.pt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", metavar="IN", type=Path, nargs="+", help="a checkpoint, or a folder with checkpoint_best.pt")
    add("destination", metavar="OUT", type=Path, help="the file to write or, with --folder or --format, the new folder")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--folder", action="store_true", help="write the weights, the vocabulary and the languages, for translating")
    choose("--format", choices=_CONVERTERS, help="write a folder for that library, with the tokenizer")
    add("--data", type=Path, metavar="DIR", help="for a folder: the data folder, if it has moved")
    add(
        "--sentencepiece-model",
        type=Path,
        metavar="FILE",
        help="for a folder: for a data folder that `lsaccel prepare` did not make",
    )
    add("--allow-other-vocabulary", action="store_true", help="go on although the vocabularies or languages differ")
    add(
        "--weight-copies",
        action=argparse.BooleanOptionalAction,
        help="whether the fairseq that will resume keeps unused weight copies in its encoder layers: 0.12.2 from "
        "PyPI does, its git version does not (default: as the fairseq that is installed here)",
    )


def run(args: argparse.Namespace) -> int:
    from lsaccel.text.writing import new_folder, replacing

    # Mistakes in the paths are reported before the slow imports.
    sources = [find_checkpoint(path) if path.is_dir() else path for path in args.sources]
    for source in sources:
        source.open("rb").close()
    _check_options(args, sources)
    logging.basicConfig(level=logging.WARNING, format="%(message)s")  # or importing fairseq turns on its own log
    converter = importlib.import_module(f"lsaccel.converters.{_CONVERTERS[args.format]}") if args.format else None
    from lsaccel.fairseq_ext.checkpoint import export

    if len(sources) > 1:
        checkpoint = export.average(sources, args.allow_other_vocabulary)
    else:
        checkpoint = export.read_checkpoint(sources[0])
    remark = f", the average of {len(sources)} checkpoints" if len(sources) > 1 else ""
    if converter is not None:
        from lsaccel.converters.trained import TrainedModel

        export.keep_only_weights(checkpoint)
        with _writing(args.destination), new_folder(args.destination) as folder:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:  # a converter starts from a checked model folder
                _fill_folder(Path(scratch), checkpoint, sources[0], args)
                model = TrainedModel.load(Path(scratch), sources[0])
            converter.write(model, folder)
    elif args.folder:
        export.keep_only_weights(checkpoint)
        with _writing(args.destination), new_folder(args.destination) as folder:
            _fill_folder(folder, checkpoint, sources[0], args)
    else:
        export.convert_optimizer_state(checkpoint, args.weight_copies)
        if not remark and checkpoint.get("last_optimizer_state") is None:
            remark = ", without optimizer state: the input has none that fairseq can resume"
        with _writing(args.destination):
            args.destination.parent.mkdir(parents=True, exist_ok=True)
            with replacing(args.destination) as stream:
                _save(checkpoint, stream)
    print(f"Wrote {args.destination}{remark}.")
    return 0


def _check_options(args: argparse.Namespace, sources: list[Path]) -> None:
    destination, averages = args.destination, len(sources) > 1
    is_folder = args.folder or args.format
    if not is_folder and (args.data or args.sentencepiece_model):
        raise UserError("--data and --sentencepiece-model are for --folder and --format")
    if args.allow_other_vocabulary and not (is_folder or averages):
        raise UserError("--allow-other-vocabulary is for --folder, --format and averaging")
    if args.weight_copies is not None and (is_folder or averages):
        raise UserError("--weight-copies is for resuming, and a folder or an average has no optimizer state")
    if not destination.exists() or is_folder:
        return
    if any(map(destination.samefile, sources)):
        raise UserError(f"{destination} is the input. Export to a new file: only the original resumes exactly.")
    if destination.is_dir():
        raise UserError(f"{destination} is a folder. Name the file to write, or add --folder.")
    if averages:  # after a pattern such as checkpoint*.pt with no OUT, this is the last of the inputs
        raise UserError(f"{destination} exists. The last name is the file to write: give the average a new one.")
    in_the_same_run = _SAVED_BY_TRAINING.fullmatch(destination.name) and destination.parent.samefile(sources[0].parent)
    if in_the_same_run or any(map(destination.resolve().match, DATA_FILES)):
        kind = "another checkpoint of the same run" if in_the_same_run else "prepared data"
        raise UserError(f"{destination} is {kind}. The last name is the file to write: choose a new one.")


def _fill_folder(folder: Path, checkpoint: "State", source: Path, args: argparse.Namespace) -> None:
    from lsaccel.fairseq_ext.checkpoint import model_folder, settings

    recorded = Path(str(settings.section(checkpoint, "task").get("data")).split(os.pathsep)[0])
    one_language = (place for place in (source.parent, recorded) if (place / "dict.txt").is_file())
    data = args.data or next(one_language, None) or find_data_folder(source, recorded)
    files = model_folder.make_self_contained(
        checkpoint, source, data, args.sentencepiece_model, args.allow_other_vocabulary
    )
    for name, path in files.items():
        shutil.copyfile(path, folder / name)
    if languages := settings.languages_of(checkpoint):
        languages.write(folder)
    with open(folder / model_folder.WEIGHTS_FILE, "wb") as stream:
        _save(checkpoint, stream)


def _save(checkpoint: "State", stream: BinaryIO) -> None:
    import torch

    try:
        torch.save(checkpoint, stream)
    except RuntimeError as error:  # after a failed write, torch fails again as it closes the archive
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


@contextlib.contextmanager
def _writing(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename is not None and error.filename2 is None:  # it names its own file
            raise
        raise UserError(f"cannot write {destination}: {error.strerror}") from None
