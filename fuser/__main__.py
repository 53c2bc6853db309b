"""`python -m fuser` is the `onnx-fuser` command."""

import sys

from fuser.cli import main

sys.exit(main())
