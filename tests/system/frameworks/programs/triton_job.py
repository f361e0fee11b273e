"""Launches a Triton kernel and a compiled function, each of which makes a tensor. Reports as JSON."""

import json
import sys

import torch
import triton
import triton.language as tl

STEP = 1024


@triton.jit
def double_kernel(source, target, STEP: tl.constexpr):
    at = tl.program_id(0) * STEP + tl.arange(0, STEP)
    tl.store(target + at, 2 * tl.load(source + at))


def with_triton(tensor):
    result = torch.empty_like(tensor)
    double_kernel[(tensor.numel() // STEP,)](tensor, result, STEP)
    return result


@torch.compile(fullgraph=True)
def compiled(tensor):
    return (2 * tensor).sin()


function = {"triton": with_triton, "compile": compiled}[sys.argv[1]]
block_bytes = int(sys.argv[2])
mark = torch.arange(STEP, dtype=torch.float32)
tensor = torch.empty(block_bytes // 4, device="cuda")
tensor[:STEP].copy_(mark)

report = {"total_bytes": torch.cuda.mem_get_info()[1]}
results = []
try:
    while True:
        results.append(function(tensor))
except torch.OutOfMemoryError as error:
    report["refusal"] = str(error)
report |= {"results": len(results), "equal": torch.equal(tensor[:STEP].cpu(), mark)}
print(json.dumps(report), flush=True)
sys.stdin.read()
