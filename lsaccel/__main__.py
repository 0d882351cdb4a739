"""`python -m lsaccel` is the `lsaccel` command."""

import sys

from lsaccel.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
