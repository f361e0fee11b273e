"""Two PyTorch jobs share a card. Each is capped by one variable, and neither imports gpuquota.

python examples/two_torch_jobs.py
gpuquota sim -- python examples/two_torch_jobs.py     # with no GPU
"""

import os
import subprocess
import sys

JOB = """
import os, sys, torch

blocks = []
try:
    while True:
        blocks.append(torch.empty(1 << 30, dtype=torch.uint8, device="cuda"))
except torch.OutOfMemoryError:
    name, total_gib = os.environ["GPUQUOTA_NAME"], torch.cuda.mem_get_info()[1] >> 30
    print(f"{name} sees {total_gib} GiB and holds {len(blocks)} GiB of tensors", flush=True)
sys.stdin.read()
"""


def start(name: str, limit: str) -> subprocess.Popen[str]:
    env = os.environ | {"GPUQUOTA_LIMIT": limit, "GPUQUOTA_NAME": name}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", JOB], env=env, stdin=pipe, stdout=pipe, text=True)


with start("train", "4GiB") as train, start("evaluate", "2GiB") as evaluate:
    for job in (train, evaluate):
        print(job.stdout.readline(), end="", flush=True)
    subprocess.run([sys.executable, "-m", "gpuquota", "status"], check=True)
sys.exit(train.returncode or evaluate.returncode)
