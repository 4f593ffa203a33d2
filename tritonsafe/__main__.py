"""`python -m tritonsafe`."""

import sys

from tritonsafe._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
