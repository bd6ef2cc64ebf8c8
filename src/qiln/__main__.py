"""`python -m qiln` is the `qiln` command."""

import sys

from qiln.inspection.command import main

sys.exit(main())
