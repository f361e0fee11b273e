"""A framework that takes all it sees, beside a small job. It is told its share, so it fits with no flags.

python examples/take_everything.py
gpuquota sim -- python examples/take_everything.py     # with no GPU
"""

import subprocess
import sys
from pathlib import Path

GPUQUOTA = [sys.executable, "-m", "gpuquota"]
HOG = [sys.executable, str(Path(__file__).with_name("hog.py"))]


def start(name: str, limit: str, *arguments: str) -> subprocess.Popen[str]:
    command = [*GPUQUOTA, "run", "--device", "0", "--name", name, "--limit", limit, "--", *HOG, *arguments]
    job = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    print(name, job.stdout.readline(), end="", flush=True)
    return job


with start("framework", "50%") as framework, start("small", "2GiB", "1") as small:
    subprocess.run([*GPUQUOTA, "status"], check=True)
sys.exit(framework.returncode or small.returncode)
