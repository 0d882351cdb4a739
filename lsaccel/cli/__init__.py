"""The `lsaccel` command: one module for each subcommand."""
