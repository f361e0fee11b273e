"""Four servers start at once and need the same 5 GiB of weights. One loads them, and the card holds one copy.

python examples/shared_weights.py
gpuquota sim -- python examples/shared_weights.py     # with no GPU
"""

import subprocess
import sys

import gpuquota

ROWS, COLUMNS = 327_680, 4096  # of fp32


def serve(number: str) -> None:
    import torch

    def as_matrix(buffer: gpuquota.Buffer) -> torch.Tensor:
        return torch.from_dlpack(buffer).view(torch.float32).view(ROWS, COLUMNS)  # no copy

    def load(buffer: gpuquota.Buffer) -> None:
        as_matrix(buffer)[-1].copy_(torch.arange(1.0, COLUMNS + 1))  # a real server copies its checkpoint

    # The weights count against the user and the card, so the limit is only for the job's other buffers.
    with gpuquota.Client() as client, client.reserve("256MiB", name=f"server{number}", device=0) as job:
        buffer = job.share("weights", ROWS * COLUMNS * 4, load)  # with keep=True they outlast all servers
        weights = as_matrix(buffer)
        how = "loaded" if buffer.is_creator else "attached"
        print(
            f"server {number} {how} the weights, whose last row starts {weights[-1, :3].tolist()}", flush=True
        )
        sys.stdin.read()


def main() -> int:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers = [subprocess.Popen([sys.executable, __file__, str(number)], **pipes) for number in range(4)]
    for server in servers:
        print(server.stdout.readline(), end="", flush=True)
    subprocess.run([sys.executable, "-m", "gpuquota", "status"], check=True)
    for server in servers:
        server.communicate()
    return any(server.returncode for server in servers)


sys.exit(serve(sys.argv[1]) if sys.argv[1:] else main())
