"""Errors that a user can act on."""


class UserError(Exception):
    """A mistake in input or set-up. The message names the cause and the fix."""


def how_to_install(extra: str) -> str:
    """Only in a clone does uv find the metadata that it needs for fairseq's dependencies."""
    return f"in a clone of lsaccel, run: uv pip install '.[{extra}]'"
