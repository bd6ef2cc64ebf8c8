"""`python -m qiln` is the `qiln` command."""

import sys

from qiln.inspection import main

sys.exit(main())
