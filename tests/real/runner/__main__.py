"""What scripts/real-card starts once it has built. That script has checked the arguments."""

import argparse
import sys
import time
from pathlib import Path

from real.runner.run import Run
from real.runner.stages import STAGES, Stage

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--results", type=Path, required=True)
parser.add_argument("--seconds", type=float, required=True, help="the time allowed, counted from --began")
parser.add_argument("--began", type=float, default=time.monotonic())
parser.add_argument("--resume", type=Path)
parser.add_argument("--retry", action="store_true")
parser.add_argument("tests", nargs="*")
options = parser.parse_args()

stages = [Stage("chosen", tuple(options.tests))] if options.tests else STAGES
run = Run(stages, options.results.resolve(), options.began, options.began + options.seconds)
sys.exit(0 if run.go(options.resume, retry=options.retry) else 1)
