"""Errors that a user can act on."""


class UserError(Exception):
    """A mistake in input or set-up. The message names the cause and the fix."""
