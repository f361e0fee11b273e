"""A notebook has been left holding memory. It is found, and gives its cache back without being killed.

python examples/idle_notebook.py
gpuquota sim -- python examples/idle_notebook.py     # with no GPU
"""

import os
import subprocess
import sys
import time

import gpuquota

NOTEBOOK = """
import sys, torch

kept = torch.arange(1000).cuda()
torch.empty(4 << 30, dtype=torch.uint8, device="cuda")  # a cell's temporary, which stays in PyTorch's cache
print(flush=True)
sys.stdin.read()
print("the notebook still has its data:", kept.cpu().sum().item() == 499500, file=sys.stderr)
"""
IDLE_SECONDS = 2  # hours, in real life


def wait_for(client, condition):
    """The notebook's status, once `condition` holds for it."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        job = next(job for job in client.status().jobs if job.name == "notebook")
        if condition(job):
            return job
        time.sleep(0.2)
    sys.exit(f"gave up waiting. The notebook's status is: {job}")


env = os.environ | {"GPUQUOTA_NAME": "notebook", "GPUQUOTA_REQUEST": "1GiB", "GPUQUOTA_LIMIT": "6GiB"}
pipe = subprocess.PIPE
with subprocess.Popen([sys.executable, "-c", NOTEBOOK], env=env, stdin=pipe, stdout=pipe) as notebook:
    notebook.stdout.readline()
    with gpuquota.Client() as client:
        job = wait_for(client, lambda job: (job.idle_seconds or 0) >= IDLE_SECONDS)  # None is unknown
        print(f"idle for {job.idle_seconds:.0f} s, holding {job.gpus[0].used_bytes >> 20} MiB", flush=True)

        subprocess.run([sys.executable, "-m", "gpuquota", "reclaim", "notebook"], check=True)
        job = wait_for(client, lambda job: job.gpus[0].used_bytes <= job.gpus[0].request_bytes)
        print(f"now holding {job.gpus[0].used_bytes >> 20} MiB")
sys.exit(notebook.returncode)
