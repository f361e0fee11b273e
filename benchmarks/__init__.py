"""What gpuquota costs. Run it with `make bench`; docs/performance.md has the method and the figures."""

import sys
from pathlib import Path

# Processes and cards are set up by the tests' harness.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
