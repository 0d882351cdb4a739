"""Times beam search on stock fairseq and on lsaccel. It takes the arguments of `lsaccel bench generate`."""

import sys

from lsaccel.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["bench", "generate", *sys.argv[1:]]))
