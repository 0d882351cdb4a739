#!/usr/bin/env python
"""Words per second of lsaccel, stock fairseq and plain PyTorch: `lsaccel bench train` as a script.

python examples/benchmark_wps.py --models 6e6d --max-tokens 512,4096,15000
python examples/benchmark_wps.py --help
"""

import sys

from lsaccel.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["bench", "train"]
    sys.exit(main())
