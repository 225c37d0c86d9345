"""Lets `accelerate launch -m robust_rlhf` start the command."""

import sys

from robust_rlhf.cli.main import main

sys.exit(main())
