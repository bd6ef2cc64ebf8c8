"""`python -m qiln` is the `qiln` command."""

import sys

from qiln.command import main

sys.exit(main())
