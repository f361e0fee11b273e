"""Moves a language model to the GPU, or else a small tensor. Reports as JSON, then waits on stdin."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
weights = {name: weight.clone() for name, weight in model.state_dict().items()}
try:
    model.cuda()
except torch.OutOfMemoryError as error:
    report = {"out_of_memory": str(error)}
    model.cpu()
    torch.cuda.empty_cache()
    small = torch.arange(1 << 20)
    report["went_on"] = torch.equal(small.cuda().cpu(), small)
else:
    report = {"reserved_bytes": torch.cuda.memory_reserved()}
report["devices"] = sorted({weight.device.type for weight in model.parameters()})
report["equal"] = [torch.equal(weight.cpu(), weights[name]) for name, weight in model.state_dict().items()]
print(json.dumps(report), flush=True)
sys.stdin.read()
