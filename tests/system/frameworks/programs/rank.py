"""One rank under torchrun: fills its GPU. The first reports for all as JSON, then they wait for a file."""

import json
import os
import sys
import time

import torch
import torch.distributed as distributed

distributed.init_process_group("gloo")  # NCCL needs kernels
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
total_bytes = torch.cuda.mem_get_info()[1]
distributed.barrier()  # every rank has its context
blocks = []
try:
    while True:
        blocks.append(torch.empty(256 << 20, dtype=torch.uint8, device="cuda"))
except torch.OutOfMemoryError:
    pass
reports = [None] * distributed.get_world_size()
distributed.all_gather_object(
    reports, {"pid": os.getpid(), "blocks": len(blocks), "total_bytes": total_bytes}
)
if distributed.get_rank() == 0:
    print(json.dumps(reports), flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
distributed.destroy_process_group()
