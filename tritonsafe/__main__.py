"""`python -m tritonsafe`."""

import os
import sys

if __name__ == "__main__":
    if sys.argv[1:2] in (["run"], ["drill"]) and sys.path[0] == os.getcwd():
        sys.path[0] = os.path.dirname(os.__file__)  # the project's `glob.py` is not for our use
    from tritonsafe._cli.main import main

    sys.exit(main())
