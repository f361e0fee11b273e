"""Passes a CUDA tensor to a spawned worker, which overwrites it. Reports as JSON, then waits on stdin."""

import json
import sys

import torch
import torch.multiprocessing as multiprocessing


def work(inbox, outbox):
    tensor = inbox.get()
    seen = tensor.cpu()
    tensor.copy_(-seen)
    torch.cuda.synchronize()
    outbox.put({"worker_sum": seen.sum().item(), "worker_total_bytes": torch.cuda.mem_get_info()[1]})
    inbox.get()


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    worker = context.Process(target=work, args=(inbox, outbox))
    worker.start()
    # So that the shared tensor starts neither a slab nor one of PyTorch's segments.
    earlier = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (4 << 20, 4096)]
    shared = torch.arange(1000).cuda()
    inbox.put(shared)
    report = outbox.get(timeout=120) | {"parent_sum": shared.cpu().sum().item(), "worker_pid": worker.pid}
    print(json.dumps(report), flush=True)
    sys.stdin.read()
    inbox.put(None)
    worker.join()
    sys.exit(worker.exitcode)
