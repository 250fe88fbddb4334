"""`python -m embedgauge` is the `embedgauge` command."""

import sys

from embedgauge.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
