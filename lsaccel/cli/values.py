"""Types for command-line values, and flags that several commands share."""

import argparse
from collections.abc import Callable


def positive_integer(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {2**31 - 1}, not {text!r}")
    return int(text)


def whole_number(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to {2**31 - 1}, not {text!r}")
    return int(text)


def number_from(lowest: float, highest: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= float(text) <= highest:
            raise argparse.ArgumentTypeError(f"expected a number from {lowest} to {highest}, not {text!r}")
        return float(text)

    return number


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding. Try windows-1252 or gb18030") from None
    return name


def _two_columns(text: str) -> tuple[str, str]:
    names = [name.strip() for name in text.split(",")]
    if len(names) != 2 or not all(names) or names[0] == names[1]:
        raise argparse.ArgumentTypeError(f"expected two different columns, as in German,English or 2,1, not {text!r}")
    return names[0], names[1]


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="the encoding of files that are not UTF-8 and have no byte-order mark, such as windows-1252 or gb18030",
    )


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        type=_two_columns,
        metavar="SOURCE,TARGET",
        help="a table's two columns, by name or by number from 1 (default: by its header, or else the first two)",
    )
