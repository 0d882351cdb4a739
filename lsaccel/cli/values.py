"""Types for command-line values."""

import argparse


def positive_integer(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {2**31 - 1}, not {text!r}")
    return int(text)
